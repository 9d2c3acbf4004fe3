/* Serves the read-only calls that the floor allows. Decides by the resolved path, as handlers/opens.py does. */
#include "loop.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "flags.h"

static const char USR[] = "/usr";

enum { MEMORY_DEVICES = 1, SPELT_ROOM = sizeof USR - 1 + PATH_ROOM };

struct found {
    int fd, error;
    bool has_links;
    bool is_spelt; /* `path` is the caller's own string, and no symlink was followed */
    struct path path;
    unsigned tags;
};

static int open_regular(const struct sandbox *sandbox, int start, const char *path, int flags, uint64_t resolve)
{
    if (sandbox->opens_only_regular || flags & O_PATH)
        return open_scoped(start, path, (unsigned)flags | (flags & O_PATH ? 0 : OPEN_ONLY_REGULAR), resolve);
    struct stat status;
    int pin = open_scoped(start, path, O_PATH | (flags & O_NOFOLLOW), resolve);
    if (pin < 0)
        return pin;
    int fd = !fstat(pin, &status) && S_ISREG(status.st_mode) ? reopen(sandbox, pin, flags & O_NONBLOCK) : -1;
    close(pin);
    errno = EINVAL;
    return fd;
}

static bool is_merged(const struct command *command, const char *path)
{
    const char *end = command->merged.bytes + command->merged.length;
    for (const char *folder = command->merged.bytes; folder < end; folder += strlen(folder) + 1)
        if (!strncmp(path, folder, strlen(folder)))
            return true;
    return false;
}

static bool open_from(const struct sandbox *sandbox, int start, const char *path, int flags, struct found *found)
{
    uint64_t scope = path[0] == '/' ? RESOLVE_IN_ROOT : RESOLVE_BENEATH;
    found->fd = open_regular(sandbox, start, path, flags, scope | RESOLVE_NO_SYMLINKS);
    found->has_links = found->fd < 0 && errno == ELOOP;
    if (found->has_links)
        found->fd = open_regular(sandbox, start, path, flags, scope | RESOLVE_NO_MAGICLINKS);
    found->error = found->fd < 0 ? errno : 0;
    return !found->has_links && (!found->error || found->error == ENOENT);
}

/* Fast path for a relative path in the floor: joins it to the start folder's path, and opens that from the root. Only
   Python renames folders, so the joined path is valid if no Python handler ran meanwhile. */
static bool find_by_string(struct server *server, const char *spelt, int flags, struct found *found)
{
    const struct command *command = server->command;
    unsigned turns = command->sandbox->pythons_turns;
    if (turns % 2 || !path_of_start(server, folder_argument(server, server->row.folder), &found->path)
        || !path_extend(&found->path, spelt))
        return false;
    found->tags = tags_of(&command->sandbox->rules, &found->path);
    found->is_spelt = found->tags & IN_FLOOR && open_from(command->sandbox, command->root, found->path.text, flags, found)
        && turns == command->sandbox->pythons_turns;
    if (!found->is_spelt)
        drop(&found->fd);
    return found->is_spelt;
}

static void find(struct server *server, const char *spelt, int flags, struct found *found)
{
    const struct command *command = server->command;
    found->fd = -1;
    if (spelt[0] == '/') {
        open_from(command->sandbox, command->root, spelt, flags, found);
        found->is_spelt = !found->has_links && path_set(&found->path, spelt);
        found->tags = found->is_spelt || (found->fd < 0 && path_fold(&found->path, spelt))
            ? tags_of(&command->sandbox->rules, &found->path)
            : NOT_READ;
    } else if (!find_by_string(server, spelt, flags, found)) {
        int start = open_start(server, folder_argument(server, server->row.folder));
        open_from(command->sandbox, start, spelt, flags, found);
        found->is_spelt = false;
        found->tags = found->error == ENOENT && path_of_own(command->sandbox, start, &found->path)
                && path_follow(&found->path, spelt)
            ? tags_of(&command->sandbox->rules, &found->path) & SUBSTITUTED
            : 0;
        drop(&start);
    }
}

/* Reads the call's path into `buffer`, or returns NULL. Rewrites /bin/x to /usr/bin/x and the like, to save a symlink
   lookup: the root is read-only, so those symlinks cannot change. */
static const char *read_path(const struct server *server, char buffer[static SPELT_ROOM])
{
    char *spelt = buffer + sizeof USR - 1;
    if (!read_string(server, argument(server, server->row.path), spelt, PATH_ROOM) || !spelt[0])
        return NULL;
    return is_merged(server->command, spelt) ? memcpy(buffer, USR, sizeof USR - 1) : spelt;
}

/* ENOENT behind a symlink proves nothing: the link may go through /proc/self, which does not resolve for the broker. */
static bool is_plainly_missing(const struct found *found)
{
    return found->error == ENOENT && !found->has_links && !(found->tags & NOT_READ)
        && (found->tags & IN_FLOOR || !(found->tags & ELSEWHERE));
}

static bool answer_missing(struct server *server, const struct found *found)
{
    struct command *command = server->command;
    if (found->tags & AROUND && !(found->tags & (IN_FLOOR | IN_CACHE)) && found->path.length < MISSED_ROOM) {
        pthread_mutex_lock(&command->noting);
        memcpy(command->missed[command->missed_count++ % MOST_MISSED], found->path.text, found->path.length + 1);
        pthread_mutex_unlock(&command->noting);
    }
    return answer(server, 0, ENOENT);
}

/* On return, `tags` has IN_PROJECT only for a file to which the rules apply. */
static bool may_be_read(const struct command *command, struct found *found)
{
    struct stat status;
    if (found->is_spelt && floor_reads(found->tags))
        return true;
    found->tags = 0;
    if (fstat(found->fd, &status) || status.st_dev == command->proc_device)
        return false;
    if (is_private_device(command, status.st_dev))
        return true;
    if (!path_of_own(command->sandbox, found->fd, &found->path))
        return false;
    found->tags = tags_of(&command->sandbox->rules, &found->path);
    if (found->tags & IN_CACHE)
        found->tags = IN_FLOOR;
    return floor_reads(found->tags);
}

/* Serves a folder, or a memory device such as /dev/urandom. No rule applies to those. Every mount but /dev is nodev. */
static bool serve_other_than_file(struct server *server, const char *spelt, int flags, struct found *found)
{
    struct stat status;
    find(server, spelt, O_PATH | (flags & O_NOFOLLOW), found);
    bool is_free = found->fd >= 0 && !fstat(found->fd, &status)
        && (S_ISDIR(status.st_mode) || (S_ISCHR(status.st_mode) && major(status.st_rdev) == MEMORY_DEVICES));
    int fd = is_free ? reopen(server->command->sandbox, found->fd, flags & O_NONBLOCK) : -1;
    drop(&found->fd);
    return fd >= 0 && hand_over(server, fd, flags, false);
}

static bool has_changed_since(const struct stat *file, const struct timespec *time)
{
    return file->st_ctim.tv_sec != time->tv_sec ? file->st_ctim.tv_sec > time->tv_sec : file->st_ctim.tv_nsec > time->tv_nsec;
}

/* Opens the substitute (see guards/substitutes.py), or returns -1 if it is missing or stale. The source of
   a/__pycache__/b.c.pyc is a/b.py. */
static int open_substitute(const struct command *command, const struct found *found)
{
    static const char PYCACHE[] = "/__pycache__";
    const struct sandbox *sandbox = command->sandbox;
    const char *text = found->path.text, *name = path_name(&found->path), *dot = strchr(name, '.');
    int folder = (int)found->path.folder, above = folder - (int)strlen(PYCACHE);
    bool is_bytecode = above > 0 && !memcmp(text + above, PYCACHE, strlen(PYCACHE));
    char spelt[2 * PATH_ROOM];
    struct path path;
    struct stat own, other;
    snprintf(spelt, sizeof spelt, ".%.*s", is_bytecode ? above : folder, text);
    if (fstatat(command->root, spelt, &other, AT_SYMLINK_NOFOLLOW))
        return -1;
    snprintf(spelt, sizeof spelt, "%s%.*s/%ju/%s", sandbox->rules.substitutes.bytes, folder, text, (uintmax_t)other.st_ino, name);
    int fd = path_set(&path, spelt) ? open_regular(sandbox, command->root, spelt, 0, RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS) : -1;
    bool is_current = fd >= 0 && !fstat(fd, &own)
        && (is_private_device(command, own.st_dev) || tags_of(&sandbox->rules, &path) & IN_CACHE)
        && (found->fd < 0 || (!fstat(found->fd, &other) && !has_changed_since(&other, &own.st_mtim)));
    if (is_current && is_bytecode && dot) {
        snprintf(spelt, sizeof spelt, ".%.*s/%.*s.py", above, text, (int)(dot - name), name);
        is_current = fstatat(command->root, spelt, &other, AT_SYMLINK_NOFOLLOW) || !has_changed_since(&other, &own.st_mtim);
    }
    if (!is_current)
        drop(&fd);
    return fd;
}

/* Only tries to lock `changing`: waiting for it while we hold `reading` could deadlock. */
static bool serve_substitute(struct server *server, const struct path *path, int fd, int flags)
{
    struct sandbox *sandbox = server->command->sandbox;
    bool is_wanted = !pthread_mutex_trylock(&sandbox->changing);
    if (is_wanted) {
        is_wanted = !lifts_discard(&sandbox->leases, server->command->id, path);
        pthread_mutex_unlock(&sandbox->changing);
    }
    if (!is_wanted)
        close(fd);
    return is_wanted && hand_over(server, fd, flags, false);
}

bool serve_read(struct server *server)
{
    struct command *command = server->command;
    struct found found;
    int flags = (int)argument(server, server->row.flags);
    char buffer[SPELT_ROOM];
    const char *spelt = flags & ~PLAIN_OPEN_FLAGS ? NULL : read_path(server, buffer);
    if (!spelt)
        return false;
    if (!strcmp(spelt, "/dev/urandom")) { /* git opens it for each object */
        found.fd = openat(command->root, spelt + 1, (flags & O_NONBLOCK) | O_CLOEXEC);
        return found.fd >= 0 && hand_over(server, found.fd, flags, false);
    }
    find(server, spelt, flags & (O_NONBLOCK | O_NOFOLLOW), &found);
    if (found.fd < 0 && found.error != ENOENT)
        return serve_other_than_file(server, spelt, flags, &found);
    if (found.fd < 0 ? !is_plainly_missing(&found)
                     : !may_be_read(command, &found) || (found.tags & IN_PROJECT && may_be_marked(found.fd))) {
        drop(&found.fd);
        return false;
    }
    int substitute = found.tags & SUBSTITUTED && command->sees_substitutes ? open_substitute(command, &found) : -1;
    if (substitute >= 0) {
        drop(&found.fd);
        return serve_substitute(server, &found.path, substitute, flags);
    }
    if (found.fd < 0)
        return answer_missing(server, &found);
    if (found.tags & IN_PROJECT) {
        pthread_mutex_lock(&command->noting);
        memcpy(command->last_read, found.path.text, found.path.length + 1);
        pthread_mutex_unlock(&command->noting);
    }
    return hand_over(server, found.fd, flags, false); /* needs no `still_waits`: ADDFD fails if the caller has died */
}

/* Lets the kernel continue `execve` of a readable file, and `access` of a private file, as Python's handlers do. */
bool serve_look(struct server *server)
{
    struct found found;
    struct stat status;
    char buffer[SPELT_ROOM];
    const char *spelt = argument(server, server->row.flags) & ~(uint64_t)AT_EACCESS ? NULL : read_path(server, buffer);
    if (!spelt)
        return false;
    find(server, spelt, O_PATH, &found);
    if (found.fd < 0)
        return server->row.operation == EXECUTE && is_plainly_missing(&found) && answer_missing(server, &found);
    bool allowed = server->row.operation == EXECUTE
        ? may_be_read(server->command, &found)
        : !fstat(found.fd, &status) && is_private_device(server->command, status.st_dev);
    close(found.fd);
    return allowed && let_continue(server);
}
