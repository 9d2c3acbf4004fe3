/* Paths as strings. Nothing in here asks the kernel. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { PATH_ROOM = 4096, LONGEST_NAME = 255 };

/* Absolute, with no empty name, no `.` and no `..`. The root's is empty. */
struct path {
    size_t length, folder; /* of all of it, and of what comes before its last slash */
    char text[PATH_ROOM];  /* ends with a NUL */
};

/* Goes on from `path` by what a command has spelt. False, with `path` spoilt, unless that ends with a real name, has
   no `..`, and fits. If the kernel then finds no link on the way, the result is the real path. */
bool path_extend(struct path *path, const char *spelt);

/* The same, from the root. */
bool path_set(struct path *path, const char *spelt);

/* Goes on from `path`, and takes each `..` back. False if it does not fit. */
bool path_follow(struct path *path, const char *spelt);

/* An absolute path with each `..` taken back, as os.path.normpath has it. Where the kernel finds no link on the way,
   that is the real path too. False if it does not fit. */
bool path_fold(struct path *path, const char *spelt);

/* Whether it is that folder, or lies beneath it. */
bool path_is_under(const struct path *path, const char *folder, size_t length);

static inline const char *path_name(const struct path *path)
{
    return path->text + path->folder + 1;
}
