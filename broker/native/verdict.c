#include "verdict.h"

#include <string.h>

unsigned tags_of(const struct rules *rules, const struct path *path)
{
    char lower[PATH_ROOM];
    for (size_t n = 0; n <= path->length; n++)
        lower[n] = path->text[n] >= 'A' && path->text[n] <= 'Z' ? (char)(path->text[n] + 'a' - 'A') : path->text[n];
    unsigned tags = matcher_tags(rules->forbids_and_trees, path->text, path->length, NULL)
        | matcher_tags(rules->guards, lower, path->length, NULL);
    if (tags & MOUNTED_IN_IMAGE)
        tags &= ~(unsigned)IN_IMAGE;
    return tags & HOSTS_IN_CACHE ? tags & ~(unsigned)IN_CACHE : tags;
}

static bool names(const struct lease *lease, const struct path *path, bool is_folder, bool in_image)
{
    unsigned tags = matcher_tags(lease->paths, path->text, path->length, NULL);
    if (in_image)
        return tags & NAMED_IN_IMAGE;
    if (tags & NAMED)
        return true;
    if (tags & NOT_IGNORED)
        return false;
    if (tags & IGNORED)
        return true;
    return tags & IGNORED_IF_FOLDER
        && (is_folder || matcher_tags(lease->paths, path->text, path->folder, NULL) & IGNORED_IF_FOLDER);
}

static bool is_for(const struct lease *lease, struct text command)
{
    return !lease->command.length
        || (lease->command.length == command.length && !memcmp(lease->command.bytes, command.bytes, command.length));
}

const struct lease *lease_for(const struct leases *leases, struct text command, double now, const struct path *path,
                              unsigned tags, bool is_folder)
{
    if (tags & (NOT_READ | NOT_CHANGED) || !(tags & (IN_WORKSPACE | IN_IMAGE)))
        return NULL;
    for (const struct lease *lease = leases->each; lease < leases->each + leases->count; lease++)
        if (now < lease->deadline && is_for(lease, command) && names(lease, path, is_folder, tags & IN_IMAGE))
            return lease->is_plain ? lease : NULL;
    return NULL;
}

bool lifts_discard(const struct leases *leases, struct text command, const struct path *path)
{
    for (const struct lease *lease = leases->each; lease < leases->each + leases->count; lease++)
        if (lease->lifts_discard && is_for(lease, command) && names(lease, path, false, false))
            return true;
    return false;
}

const struct tree *tree_for(const struct lease *lease, const struct path *path)
{
    for (const struct tree *tree = lease->trees; tree < lease->trees + lease->tree_count; tree++)
        if (path_is_under(path, tree->root.bytes, tree->root.length))
            return tree;
    return NULL;
}
