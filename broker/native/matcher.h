/* Matches a path against many patterns, as policy/matcher.py does. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct matcher;

/* `room` is the most patterns that can be added. Returns NULL if out of memory. */
struct matcher *matcher_new(size_t room);
void matcher_free(struct matcher *matcher);

/* Each component of `text` begins with a slash. An empty component is `**`, and a NUL byte is `*`. An `exact` pattern
   matches only the path itself, any other also everything beneath it. False if full or out of memory. */
bool matcher_add(struct matcher *matcher, const char *text, size_t length, unsigned tags, bool exact);

/* The tags of all matching patterns. The path is absolute and has no empty component, so the root is "". `shortest`, if
   given, gets the length of the shortest prefix of the path that one of them matches. */
unsigned matcher_tags(const struct matcher *matcher, const char *path, size_t length, size_t *shortest);
