#include "path.h"

#include <string.h>

static void go_up(struct path *path)
{
    path->length = path->folder;
    while (path->folder && path->text[--path->folder] != '/')
        continue;
}

static bool walk(struct path *path, const char *spelt, bool plainly)
{
    for (;;) {
        size_t length = strcspn(spelt, "/");
        bool stays = length == 0 || (length == 1 && spelt[0] == '.');
        bool goes_up = length == 2 && spelt[0] == '.' && spelt[1] == '.';
        if ((goes_up && plainly) || length > LONGEST_NAME || path->length + 1 + length >= PATH_ROOM)
            return false;
        if (goes_up) {
            go_up(path);
        } else if (!stays) {
            path->folder = path->length;
            path->text[path->length++] = '/';
            memcpy(path->text + path->length, spelt, length);
            path->length += length;
        }
        if (!spelt[length]) {
            path->text[path->length] = 0;
            return !stays || !plainly;
        }
        spelt += length + 1;
    }
}

bool path_extend(struct path *path, const char *spelt)
{
    return walk(path, spelt, true);
}

bool path_set(struct path *path, const char *spelt)
{
    path->length = path->folder = 0;
    return spelt[0] == '/' && walk(path, spelt, true);
}

bool path_follow(struct path *path, const char *spelt)
{
    return walk(path, spelt, false);
}

bool path_fold(struct path *path, const char *spelt)
{
    path->length = path->folder = 0;
    return spelt[0] == '/' && walk(path, spelt, false);
}

bool path_is_under(const struct path *path, const char *folder, size_t length)
{
    return length <= path->length && !memcmp(path->text, folder, length)
        && (length == path->length || path->text[length] == '/');
}
