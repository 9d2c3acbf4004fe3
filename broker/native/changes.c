/* Performs the simple changes: in the sandbox's private folders, or on a leased path that no forbid or guard covers.

   Each handler decides on the path as a string, and then opens it with RESOLVE_NO_SYMLINKS. So the string is the real
   path, whatever the command does meanwhile. If the system call fails, Python repeats it and returns the error. */
#include "loop.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <time.h>
#include <unistd.h>

#include "flags.h"

enum { SET_ID = S_ISUID | S_ISGID, ANY_RUNS = 0111, PINNED_BLOCKS = 2048 };

struct entry {
    struct path path;
    unsigned tags;
    bool exists, lacks_folder, borrows_folder;
    struct statx status;
    const struct lease *lease; /* NULL in the sandbox's private folders */
    const struct tree *tree;
    int folder; /* the parent folder, on a writable mount */
    int pin;
};

static bool look(int folder, const char *name, struct statx *status)
{
    return !statx(folder, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_TYPE | STATX_MODE | STATX_INO | STATX_BLOCKS,
                  status);
}

static dev_t device_of(const struct statx *status)
{
    return makedev(status->stx_dev_major, status->stx_dev_minor);
}

static bool is_same(const struct statx *one, const struct statx *other)
{
    return device_of(one) == device_of(other) && one->stx_ino == other->stx_ino && one->stx_mode == other->stx_mode;
}

static bool is_at(int fd, const struct statx *wanted)
{
    struct statx status;
    return fd >= 0 && look(fd, "", &status) && is_same(&status, wanted);
}

static bool spell(struct server *server, unsigned folder, unsigned address, struct path *path)
{
    char spelt[PATH_ROOM];
    if (!read_string(server, argument(server, address), spelt, sizeof spelt))
        return false;
    if (spelt[0] == '/')
        return path_set(path, spelt);
    return path_of_start(server, folder_argument(server, folder), path) && path_extend(path, spelt);
}

static int pin_folder(int top, size_t top_length, struct path *path)
{
    path->text[path->folder] = 0;
    const char *rest = path->folder > top_length ? path->text + top_length + 1 : ".";
    int fd = open_scoped(top, rest, O_PATH | O_DIRECTORY, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS);
    path->text[path->folder] = '/';
    return fd;
}

/* Whether the entry is private to the sandbox. A leased host path may be mounted inside the private /tmp. */
static bool is_own(const struct command *command, const struct entry *entry, const struct statx *folder)
{
    const struct leases *leases = &command->sandbox->leases;
    if (!is_private_device(command, device_of(folder)) && !(entry->tags & IN_CACHE))
        return false;
    for (size_t n = 0; n < leases->count; n++) {
        const struct tree *tree = tree_for(&leases->each[n], &entry->path);
        if (tree && tree->root.length) /* a machine's root lies above all, and holds none of it */
            return false;
    }
    return true;
}

static bool probe(struct entry *entry)
{
    entry->exists = look(entry->folder, path_name(&entry->path), &entry->status);
    return entry->exists ? !(entry->status.stx_attributes & IS_MOUNT_ROOT) : errno == ENOENT;
}

static bool reach_own(const struct command *command, struct entry *entry)
{
    struct statx folder;
    entry->folder = pin_folder(command->root, 0, &entry->path);
    return entry->folder >= 0 && look(entry->folder, "", &folder) && probe(entry) && is_own(command, entry, &folder)
        && !command->sandbox->has_mount_points;
}

static const struct lease *choose(const struct command *command, const struct entry *entry, bool is_folder)
{
    return lease_for(&command->sandbox->leases, command->id, seconds(CLOCK_BOOTTIME), &entry->path, entry->tags,
                     is_folder);
}

/* Opens the entry's parent folder on a writable mount, and stats the entry. Reuses `beside`'s folder if it is the same.

   A lease's mount of the workspace or the image shows the same files as the command's mount, so only the former is looked at. */
static bool reach(struct server *server, struct entry *entry, const struct entry *beside)
{
    const struct command *command = server->command;
    struct path *path = &entry->path;
    entry->tags = tags_of(&command->sandbox->rules, path);
    bool as_folder = server->row.operation == MKDIR;
    const struct lease *lease = choose(command, entry, as_folder);
    if (!lease)
        return reach_own(command, entry);
    const struct tree *tree = tree_for(lease, path);
    if (!tree || !tree->is_whole || tree->root.length == path->length)
        return false;
    entry->lease = lease;
    entry->tree = tree;
    entry->borrows_folder = beside && beside->tree == tree && beside->path.folder == path->folder
        && !memcmp(beside->path.text, path->text, path->folder);
    entry->folder = entry->borrows_folder ? beside->folder : pin_folder(tree->fd, tree->root.length, path);
    entry->lacks_folder = entry->folder < 0 && errno == ENOENT;
    if (entry->folder < 0 || !probe(entry))
        return false;
    return !entry->exists || !S_ISDIR(entry->status.stx_mode) == !as_folder || choose(command, entry, !as_folder) == lease;
}

static bool reach_first(struct server *server, struct entry *entry)
{
    return spell(server, server->row.folder, server->row.path, &entry->path) && reach(server, entry, NULL);
}

static bool is_plain_file(const struct entry *entry)
{
    return entry->exists && S_ISREG(entry->status.stx_mode) && !(entry->status.stx_mode & SET_ID);
}

/* Opens the entry with O_PATH, and checks that it is still the inode that `probe` saw. */
static bool pin(struct entry *entry)
{
    entry->pin = openat(entry->folder, path_name(&entry->path), O_PATH | O_NOFOLLOW | O_CLOEXEC);
    return is_at(entry->pin, &entry->status);
}

static bool is_live(const struct entry *entry)
{
    return !entry->lease || seconds(CLOCK_BOOTTIME) < entry->lease->deadline;
}

static bool is_kept(const struct entry *entry)
{
    return entry->lease && !(entry->tags & IN_IMAGE);
}

/* The last check before a change. The lease's deadline comes last, since the keeper may have taken a while. */
static bool may_act(struct server *server, const struct entry *entry, enum change change)
{
    return still_waits(server) && (!is_kept(entry) || keep(server, entry->lease, change, &entry->path)) && is_live(entry);
}

/* False for a small file that the caller may have open: Python keeps a descriptor of those across the unlink. */
static bool may_lose_name(struct server *server, const struct entry *entry)
{
    return !entry->lease || entry->status.stx_blocks > PINNED_BLOCKS || !may_have_open(server, &entry->status);
}

/* Exits if the change cannot be logged, so that none goes unseen. The daemon ends a sandbox whose broker has died. */
static void record(struct server *server, enum effect effect, const struct entry *entry, const struct entry *other)
{
    struct sandbox *sandbox = server->command->sandbox;
    if (!entry->lease)
        return;
    size_t id = server->command->id.length + 1, first = entry->path.length + 1;
    size_t second = other ? other->path.length + 1 : 1;
    char *texts = malloc(id + first + second);
    if (!texts)
        _exit(1);
    sandbox->records[sandbox->record_count++] = (struct record){
        .time = seconds(CLOCK_REALTIME),
        .thread = (int)server->call.pid,
        .number = server->call.data.nr,
        .effect = effect,
        .lease = (size_t)(entry->lease - sandbox->leases.each),
        .command = memcpy(texts, server->command->id.bytes, id),
        .path = memcpy(texts + id, entry->path.text, first),
        .other = memcpy(texts + id + first, other ? other->path.text : "", second),
    };
}

static bool finish(struct server *server, enum effect effect, const struct entry *entry, const struct entry *other)
{
    record(server, effect, entry, other);
    return answer(server, 0, 0);
}

static int open_existing(struct server *server, struct entry *entry, int flags)
{
    if (!is_plain_file(entry) || !pin(entry))
        return -1;
    if (entry->lease && (flags & O_ACCMODE) == O_RDWR && !(flags & O_TRUNC)) {
        int readable = reopen(server->command->sandbox, entry->pin, O_RDONLY | O_NONBLOCK);
        bool marked = readable < 0 || may_be_marked(readable);
        if (readable >= 0)
            close(readable);
        if (marked)
            return -1;
    }
    return may_act(server, entry, KEEP_WRITE) ? reopen(server->command->sandbox, entry->pin, flags) : -1;
}

static int create(struct server *server, struct entry *entry, int flags, mode_t mode)
{
    if (mode & SET_ID || is_another_user(server) || !adopt_umask(server) || !may_act(server, entry, KEEP_MAKE))
        return -1;
    int fd = openat(entry->folder, path_name(&entry->path), flags | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd >= 0 && entry->lease)
        note_made(server, entry->lease, &entry->path);
    return fd;
}

static bool open_to_write(struct server *server, struct entry *entry)
{
    int flags = (int)argument(server, server->row.flags), kept = flags & (O_ACCMODE | O_TRUNC | O_APPEND | O_NONBLOCK);
    mode_t mode = argument(server, server->row.value) & 07777;
    if (flags & ~(kept | O_CREAT | O_EXCL | PLAIN_OPEN_FLAGS) || (flags & O_ACCMODE) == O_ACCMODE
        || !spell(server, server->row.folder, server->row.path, &entry->path))
        return false;
    /* Safe to continue: the flags are in a register, and Landlock allows writing only to a few devices. */
    if (!strcmp(entry->path.text, "/dev/null"))
        return let_continue(server);
    if (!reach(server, entry, NULL))
        return entry->lacks_folder && answer(server, 0, ENOENT);
    if (entry->lease && !entry->lease->has_opened)
        return false;
    if (entry->exists && flags & O_CREAT && flags & O_EXCL)
        return answer(server, 0, EEXIST);
    int fd = entry->exists ? open_existing(server, entry, kept) : flags & O_CREAT ? create(server, entry, kept, mode) : -1;
    if (fd < 0)
        return false;
    record(server, !entry->exists ? CREATED : flags & O_TRUNC ? EMPTIED : OPENED, entry, NULL);
    server->opened.fd = fd;
    server->opened.flags = flags;
    server->opened.may_be_run = (entry->exists ? entry->status.stx_mode : mode) & ANY_RUNS;
    return true;
}

static bool make_folder(struct server *server, struct entry *entry)
{
    bool reached = reach_first(server, entry);
    if (entry->exists || entry->lacks_folder)
        return answer(server, 0, entry->exists ? EEXIST : ENOENT);
    return reached && !is_another_user(server) && adopt_umask(server) && may_act(server, entry, KEEP_MAKE)
        && !mkdirat(entry->folder, path_name(&entry->path), argument(server, server->row.value) & 07777)
        && finish(server, MADE_FOLDER, entry, NULL);
}

static bool remove_name(struct server *server, struct entry *entry)
{
    int flags = server->row.operation == RMDIR ? AT_REMOVEDIR : (int)argument(server, server->row.flags);
    if (flags & ~AT_REMOVEDIR || !reach_first(server, entry))
        return false;
    if (!entry->exists)
        return answer(server, 0, ENOENT);
    return !flags == !S_ISDIR(entry->status.stx_mode) && !(entry->lease && entry->tags & NOT_REMOVED)
        && may_lose_name(server, entry) && may_act(server, entry, KEEP_REMOVE)
        && !unlinkat(entry->folder, path_name(&entry->path), flags) && finish(server, REMOVED, entry, NULL);
}

/* Resolves the source and the destination, which must be on the same mount. */
static bool reach_both(struct server *server, struct entry *old, struct entry *new)
{
    return reach_first(server, old) && is_plain_file(old)
        && spell(server, server->row.new_folder, server->row.new_path, &new->path) && reach(server, new, old)
        && old->tree == new->tree;
}

static bool rename_file(struct server *server, struct entry *old, struct entry *new)
{
    unsigned flags = (unsigned)argument(server, server->row.flags);
    if (flags & ~(unsigned)RENAME_NOREPLACE || !reach_both(server, old, new) || (old->lease && old->tags & NOT_REMOVED))
        return false;
    if (new->exists && (flags || !is_plain_file(new) || is_same(&old->status, &new->status) || !may_lose_name(server, new)))
        return false;
    return still_waits(server) && (!is_kept(old) || keep_move(server, old->lease, &old->path, &new->path, new->exists))
        && is_live(old)
        && !syscall(SYS_renameat2, old->folder, path_name(&old->path), new->folder, path_name(&new->path), flags)
        && finish(server, RENAMED, old, new);
}

static bool link_file(struct server *server, struct entry *old, struct entry *new)
{
    struct sandbox *sandbox = server->command->sandbox;
    if ((int)argument(server, server->row.flags) & ~AT_SYMLINK_FOLLOW || !reach_both(server, old, new) || new->exists
        || (is_kept(old) && !keep(server, old->lease, KEEP_METADATA, &old->path)) || !may_act(server, new, KEEP_MAKE))
        return false;
    forget(&sandbox->history, new->path.text); /* a hard link is a new name, but its content is not new */
    return !linkat(old->folder, path_name(&old->path), new->folder, path_name(&new->path), 0)
        && finish(server, LINKED, old, new);
}

static bool reach_descriptor(struct server *server, struct entry *entry)
{
    int fd = copy_descriptor(server, (int)argument(server, server->row.folder));
    if (fd < 0)
        return false;
    bool found = !(fcntl(fd, F_GETFL) & O_PATH) && path_of_own(server->command->sandbox, fd, &entry->path)
        && reach(server, entry, NULL) && entry->exists && is_at(fd, &entry->status);
    close(fd);
    return found;
}

/* Resolves a file or folder by its path or, if the call has none, by its descriptor. */
static bool reach_object(struct server *server, struct entry *entry, bool has_path)
{
    int flags = (int)argument(server, server->row.flags);
    if (flags & ~(has_path ? AT_SYMLINK_NOFOLLOW : 0) || !(has_path ? reach_first : reach_descriptor)(server, entry))
        return false;
    return is_plain_file(entry) || (entry->exists && S_ISDIR(entry->status.stx_mode));
}

static bool change_mode(struct server *server, struct entry *entry)
{
    char link[16];
    mode_t mode = argument(server, server->row.value) & 07777;
    if (mode & SET_ID || !reach_object(server, entry, has_argument(server->row.path)) || !pin(entry)
        || !may_act(server, entry, KEEP_METADATA))
        return false;
    if (mode & ANY_RUNS && !(entry->status.stx_mode & ANY_RUNS))
        await_handovers(server->command->sandbox);
    snprintf(link, sizeof link, "%d", entry->pin);
    return !fchmodat(server->command->sandbox->own_fds, link, mode, 0) && finish(server, CHANGED, entry, NULL);
}

static bool change_times(struct server *server, struct entry *entry)
{
    struct timespec times[2] = {{.tv_nsec = UTIME_NOW}, {.tv_nsec = UTIME_NOW}};
    uint64_t address = argument(server, server->row.value);
    if (address && !read_memory(server, address, times, sizeof times))
        return false;
    return (times[0].tv_nsec != UTIME_OMIT || times[1].tv_nsec != UTIME_OMIT)
        && reach_object(server, entry, argument(server, server->row.path)) && may_act(server, entry, KEEP_METADATA)
        && !utimensat(entry->folder, path_name(&entry->path), times, AT_SYMLINK_NOFOLLOW)
        && finish(server, CHANGED, entry, NULL);
}

static bool dispatch(struct server *server, struct entry *first, struct entry *second)
{
    switch (server->row.operation) {
    case OPEN: return open_to_write(server, first);
    case MKDIR: return make_folder(server, first);
    case UNLINK:
    case RMDIR: return remove_name(server, first);
    case RENAME: return rename_file(server, first, second);
    case LINK: return link_file(server, first, second);
    case CHMOD: return change_mode(server, first);
    case TIMES: return change_times(server, first);
    default: return false;
    }
}

/* Closes every descriptor but `opened` before `changing` is released, or a lease's mount could not be removed. */
bool serve_change(struct server *server)
{
    struct entry entries[2];
    for (struct entry *each = entries; each < entries + 2; each++) {
        each->exists = each->lacks_folder = each->borrows_folder = false;
        each->lease = NULL;
        each->tree = NULL;
        each->folder = each->pin = -1;
    }
    bool served = dispatch(server, &entries[0], &entries[1]);
    for (struct entry *each = entries; each < entries + 2; each++) {
        if (!each->borrows_folder)
            drop(&each->folder);
        drop(&each->pin);
    }
    return served;
}
