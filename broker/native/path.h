/* Lexical operations on paths. None makes a system call. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { PATH_ROOM = 4096, LONGEST_NAME = 255 };

/* Absolute, with no empty, `.` or `..` component. The root is "". */
struct path {
    size_t length, folder; /* the lengths of the whole path and of its dirname */
    char text[PATH_ROOM];  /* ends with a NUL */
};

/* Appends a command's relative path. Returns false, leaving `path` undefined, if that has a `..`, ends in `.` or a
   slash, or does not fit. If the kernel then finds no symlink on the way, the result is the real path. */
bool path_extend(struct path *path, const char *spelt);

/* Like `path_extend`, for an absolute path. */
bool path_set(struct path *path, const char *spelt);

/* Appends a relative path, resolving `..` lexically. False if it does not fit. */
bool path_follow(struct path *path, const char *spelt);

/* Sets an absolute path, resolving `..` lexically like os.path.normpath. If the kernel finds no symlink on the way,
   that is the real path too. False if it does not fit. */
bool path_fold(struct path *path, const char *spelt);

/* Whether `path` is `folder`, or lies beneath it. */
bool path_is_under(const struct path *path, const char *folder, size_t length);

static inline const char *path_name(const struct path *path)
{
    return path->text + path->folder + 1;
}
