/* Matches a path against many patterns, as policy/matcher.py does. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct matcher;

/* Room for so many patterns. NULL without memory. */
struct matcher *matcher_new(size_t room);
void matcher_free(struct matcher *matcher);

/* Each name of the text begins with a slash. An empty name is `**`, and a NUL byte is `*`. An `exact` pattern
   matches a path itself, and any other also all that lies beneath. False without room or memory. */
bool matcher_add(struct matcher *matcher, const char *text, size_t length, unsigned tags, bool exact);

/* The tags of all patterns that match. The path is absolute and has no empty name, so the root's is empty.
   `shortest`, if given, gets the length of the shortest start of the path that one of them matches. */
unsigned matcher_tags(const struct matcher *matcher, const char *path, size_t length, size_t *shortest);
