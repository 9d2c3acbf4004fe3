/* Inspects the calling thread and answers its call, for the handlers: seccomp_unotify(2) and proc(5). */
#include "loop.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { SMALLEST_PAGE = 4096, USUAL_STRING = 256, DESCRIPTORS_SEARCHED = 64, PIDFD_OF_THREAD = O_EXCL };

static const char DELETED[] = " (deleted)", PRIVATE_MARK[] = "user.intentcage.private";

uint64_t argument(const struct server *server, unsigned position)
{
    return has_argument(position) ? server->call.data.args[position] : 0;
}

int folder_argument(const struct server *server, unsigned position)
{
    return has_argument(position) ? (int)server->call.data.args[position] : AT_FDCWD;
}

bool read_memory(const struct server *server, uint64_t address, void *buffer, size_t size)
{
    struct iovec ours = {buffer, size}, theirs = {(void *)(uintptr_t)address, size};
    return process_vm_readv((pid_t)server->call.pid, &ours, 1, &theirs, 1, 0) == (ssize_t)size;
}

/* Reads at most to a page boundary at a time, since the next page may be unmapped. */
bool read_string(const struct server *server, uint64_t address, char *buffer, size_t room)
{
    for (size_t done = 0, size; done < room; done += size) {
        size = SMALLEST_PAGE - (address + done) % SMALLEST_PAGE;
        size = !done && size > USUAL_STRING ? USUAL_STRING : size;
        size = size > room - done ? room - done : size;
        if (!read_memory(server, address + done, buffer + done, size))
            return false;
        if (memchr(buffer + done, 0, size))
            return true;
    }
    return false;
}

void drop(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

void drop_handles(struct server *server)
{
    drop(&server->proc);
    drop(&server->status);
    drop(&server->pidfd);
}

static void follow_caller(struct server *server)
{
    if (server->thread != server->call.pid)
        drop_handles(server);
    server->thread = server->call.pid;
}

static int proc_of(struct server *server)
{
    follow_caller(server);
    if (server->proc < 0) {
        char path[32];
        snprintf(path, sizeof path, "/proc/%u", server->thread);
        server->proc = open(path, O_PATH | O_CLOEXEC);
    }
    return server->proc;
}

/* Drops the cached descriptors after a failure: their thread may have exited, and its id may be reused. */
static ssize_t checked(struct server *server, ssize_t result)
{
    if (result < 0)
        drop_handles(server);
    return result;
}

int copy_descriptor(struct server *server, int number)
{
    follow_caller(server);
    if (server->pidfd < 0)
        server->pidfd = (int)syscall(SYS_pidfd_open, server->thread, PIDFD_OF_THREAD);
    if (server->pidfd < 0) /* before Linux 6.9 (PIDFD_THREAD), only a thread group leader has a pidfd */
        server->pidfd = (int)syscall(SYS_pidfd_open, server->thread, 0);
    return (int)checked(server, syscall(SYS_pidfd_getfd, server->pidfd, number, 0));
}

int open_start(struct server *server, int folder)
{
    if (folder != AT_FDCWD)
        return copy_descriptor(server, folder);
    return (int)checked(server, openat(proc_of(server), "cwd", O_PATH | O_CLOEXEC));
}

static bool path_of_link(int folder, const char *link, struct path *path)
{
    char target[PATH_ROOM];
    ssize_t length = readlinkat(folder, link, target, sizeof target);
    if (length <= 0 || length == sizeof target)
        return false;
    target[length] = 0;
    size_t ending = strlen(DELETED);
    return ((size_t)length < ending || strcmp(target + length - ending, DELETED)) && path_set(path, target);
}

bool path_of_start(struct server *server, int folder, struct path *path)
{
    char link[32] = "cwd";
    if (folder != AT_FDCWD)
        snprintf(link, sizeof link, "fd/%d", folder);
    return checked(server, path_of_link(proc_of(server), link, path) ? 0 : -1) == 0;
}

bool path_of_own(const struct sandbox *sandbox, int fd, struct path *path)
{
    char link[16];
    snprintf(link, sizeof link, "%d", fd);
    return path_of_link(sandbox->own_fds, link, path);
}

int reopen(const struct sandbox *sandbox, int fd, int flags)
{
    char link[16];
    snprintf(link, sizeof link, "%d", fd);
    return openat(sandbox->own_fds, link, flags | O_NOCTTY | O_CLOEXEC);
}

int open_scoped(int folder, const char *path, uint64_t flags, uint64_t resolve)
{
    struct open_how how = {.flags = flags | O_CLOEXEC, .resolve = resolve};
    return (int)syscall(SYS_openat2, folder, path, &how, sizeof how);
}

bool is_private_device(const struct command *command, dev_t device)
{
    for (size_t n = 0; n < MOST_DEVICES; n++)
        if (command->private_devices[n] == device)
            return true;
    return false;
}

bool may_be_marked(int fd)
{
    char names[1024];
    ssize_t length = flistxattr(fd, names, sizeof names);
    return length < 0 ? errno != EOPNOTSUPP : memmem(names, (size_t)length, PRIVATE_MARK, sizeof PRIVATE_MARK) != NULL;
}

/* Takes the caller's umask, since masking the mode ourselves would be wrong under a default ACL: umask(2). A process
   name cannot forge the "Umask:" line, because the kernel escapes newlines in it. */
bool adopt_umask(struct server *server)
{
    char status[256];
    int proc = proc_of(server);
    if (server->status < 0)
        server->status = openat(proc, "status", O_RDONLY | O_CLOEXEC);
    ssize_t length = checked(server, pread(server->status, status, sizeof status - 1, 0));
    status[length < 0 ? 0 : length] = 0;
    const char *line = strstr(status, "\nUmask:\t");
    if (line)
        umask((mode_t)strtoul(line + strlen("\nUmask:\t"), NULL, 8));
    return line;
}

static bool leads_to(int folder, const char *link, const struct statx *file)
{
    struct statx found;
    return !statx(folder, link, AT_STATX_DONT_SYNC, STATX_INO, &found) && found.stx_ino == file->stx_ino
        && found.stx_dev_major == file->stx_dev_major && found.stx_dev_minor == file->stx_dev_minor;
}

/* As `_is_open_in_caller` in handlers/entries.py. */
bool may_have_open(struct server *server, const struct statx *file)
{
    _Alignas(struct dirent64) char listing[DESCRIPTORS_SEARCHED * 32];
    int folder = (int)checked(server, openat(proc_of(server), "fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder < 0)
        return true;
    long length = syscall(SYS_getdents64, folder, listing, sizeof listing);
    bool found = length < 0 || (S_ISDIR(file->stx_mode) && leads_to(server->proc, "cwd", file));
    for (long at = 0; !found && at < length; at += ((struct dirent64 *)(listing + at))->d_reclen) {
        const char *name = listing + at + offsetof(struct dirent64, d_name);
        found = name[0] != '.' && leads_to(folder, name, file);
    }
    close(folder);
    return found;
}

/* Call this after the last look at the caller and before acting: if the caller has died, its thread id may have been
   reused. See "Caveats regarding the use of /proc/tid/mem" in seccomp_unotify(2). */
bool still_waits(const struct server *server)
{
    return !ioctl(server->command->listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &server->call.id);
}

/* SEND fails only if the caller is gone, and then the call counts as answered too. */
static bool respond(const struct server *server, struct seccomp_notif_resp response)
{
    response.id = server->call.id;
    ioctl(server->command->listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
    return true;
}

bool answer(const struct server *server, int value, int error)
{
    return respond(server, (struct seccomp_notif_resp){.val = value, .error = -error});
}

bool let_continue(const struct server *server)
{
    return respond(server, (struct seccomp_notif_resp){.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE});
}

/* Installs `fd` in the caller, and closes ours. execve(2) fails with ETXTBSY while a file is open for writing, so with
   `may_be_run` ours is closed before the caller resumes. */
bool hand_over(const struct server *server, int fd, int flags, bool may_be_run)
{
    struct seccomp_notif_addfd addition = {
        .id = server->call.id,
        .flags = may_be_run ? 0 : SECCOMP_ADDFD_FLAG_SEND,
        .srcfd = (unsigned)fd,
        .newfd_flags = (unsigned)flags & O_CLOEXEC,
    };
    int number = ioctl(server->command->listener, SECCOMP_IOCTL_NOTIF_ADDFD, &addition), error = errno;
    close(fd);
    return number < 0 ? answer(server, 0, error) : !may_be_run || answer(server, number, 0);
}
