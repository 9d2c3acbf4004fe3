/* Lets the kernel answer what root asks of its own ids and files. handlers/users.py answers for the other users. */
#include "loop.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { COPY_NUMBER = 1023, LIMIT_SHIFT = 40 }; /* as in traps.py, and `_FIRST_LIMIT` in handlers/users.py */
static const char OWNER_MARK[] = "user.rootlesscontainers";

bool is_another_user(const struct server *server)
{
    struct rlimit limit;
    return server->command->sandbox->has_users
        && (prlimit((pid_t)server->call.pid, RLIMIT_LOCKS, NULL, &limit) || limit.rlim_cur >> LIMIT_SHIFT == 1);
}

static int pin_path(struct server *server, int folder, const char *spelt)
{
    const uint64_t in_root = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS;
    char joined[2 * PATH_ROOM];
    struct path path;
    if (spelt[0] == '/')
        return open_scoped(server->command->root, spelt, O_PATH, in_root);
    int start = open_start(server, folder), fd = open_scoped(start, spelt, O_PATH, RESOLVE_BENEATH), error = errno;
    if (fd < 0 && error == EXDEV && path_of_own(server->command->sandbox, start, &path)) { /* it leaves its start */
        snprintf(joined, sizeof joined, "%s/%s", path.text, spelt);
        fd = open_scoped(server->command->root, joined, O_PATH, in_root);
        error = errno;
    }
    drop(&start);
    errno = error;
    return fd;
}

/* It follows a last link even for lstat(2), which at worst leaves the call to Python. */
bool serve_status(struct server *server)
{
    char spelt[PATH_ROOM], link[32];
    int folder = folder_argument(server, server->row.folder);
    uint64_t address = argument(server, server->row.path);
    spelt[0] = 0;
    if (folder == COPY_NUMBER || (address && !read_string(server, address, spelt, sizeof spelt)))
        return false;
    int fd = spelt[0] ? pin_path(server, folder, spelt) : open_start(server, folder);
    if (fd < 0)
        return (errno == ENOENT || errno == ENOTDIR) && let_continue(server);
    bool is_marked = !spelt[0] && fgetxattr(fd, OWNER_MARK, NULL, 0) >= 0;
    if (spelt[0] || (!is_marked && errno == EBADF)) { /* fgetxattr takes no O_PATH descriptor */
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        is_marked = getxattr(link, OWNER_MARK, NULL, 0) >= 0;
    }
    close(fd);
    return !is_marked && let_continue(server);
}
