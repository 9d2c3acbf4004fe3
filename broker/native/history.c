/* Asks the keeper to save a path's state before a change, as keeping.py does. keeper_protocol.py defines the messages.

   A new path has no state to save. So a step that creates many gets a slate from the keeper: a file to which we append
   each new path before creating it, without waiting for a reply. */
#include "loop.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

enum { JUST_MADE_NS = 250000000 };

struct reply {
    uint32_t kept, room; /* a refusal's reason follows. We drop it: Python asks again, and reports it */
};

static struct step step_of(const struct server *server, const struct lease *lease)
{
    return (struct step){lease->serial, server->command->serial};
}

static bool is_step(struct step one, struct step other)
{
    return one.lease == other.lease && one.command == other.command;
}

static struct known *slot_of(struct history *history, const char *path)
{
    uint32_t hash = 2166136261u;
    for (; *path; path++)
        hash = (hash ^ (unsigned char)*path) * 16777619u;
    return &history->known[hash % KNOWN_PATHS];
}

/* The change for which this step last had the path saved, or 0. A cache miss only costs another request. */
static enum change known(struct history *history, struct step step, const char *path)
{
    const struct known *slot = slot_of(history, path);
    return slot->path && is_step(slot->step, step) && !strcmp(slot->path, path) ? slot->kept : 0;
}

static int64_t now_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* A file that the step has just created has no content to save. Later, another process may have written to it. */
static bool is_just_made(struct history *history, struct step step, const char *path)
{
    int64_t made = known(history, step, path) ? slot_of(history, path)->made : 0;
    return made && now_ns(CLOCK_MONOTONIC) - made < JUST_MADE_NS;
}

static void remember(struct history *history, struct step step, const char *path, enum change kept)
{
    struct known *slot = slot_of(history, path);
    free(slot->path);
    *slot = (struct known){step, kept, 0, strdup(path)};
}

void forget(struct history *history, const char *path)
{
    struct known *slot = slot_of(history, path);
    free(slot->path);
    slot->path = NULL;
}

void forget_all(struct history *history)
{
    for (struct known *slot = history->known; slot < history->known + KNOWN_PATHS; slot++)
        if (slot->path)
            forget(history, slot->path);
}

static void close_slate(struct slate *slate)
{
    if (slate->room)
        drop(&slate->fd);
    slate->room = 0;
}

void close_slates(struct history *history)
{
    for (size_t n = 0; n < SLATES; n++)
        close_slate(&history->slates[n]);
}

static struct slate *slate_of(struct history *history, struct step step)
{
    for (struct slate *slate = history->slates; slate < history->slates + SLATES; slate++)
        if (slate->room && is_step(slate->step, step))
            return slate;
    return NULL;
}

static bool write_on_slate(struct history *history, struct step step, const struct path *path)
{
    struct slate *slate = slate_of(history, step);
    if (!slate)
        return false;
    int64_t time = now_ns(CLOCK_REALTIME);
    uint16_t length = (uint16_t)path->length;
    struct iovec parts[] = {{&time, sizeof time}, {&length, sizeof length}, {(char *)path->text, length}};
    size_t size = sizeof time + sizeof length + length;
    if (size >= slate->room || writev(slate->fd, parts, 3) != (ssize_t)size) {
        close_slate(slate);
        return false;
    }
    slate->room -= size;
    return true;
}

/* Returns the slate's descriptor if the reply carries one, or else -1. */
static int receive_reply(struct history *history, int milliseconds, struct reply *reply)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct pollfd keeper = {.fd = history->keeper, .events = POLLIN};
    struct iovec part = {reply, sizeof *reply};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    int fd = -1;
    history->owes_answer = poll(&keeper, 1, milliseconds) != 1
        || recvmsg(history->keeper, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) != sizeof *reply;
    if (history->owes_answer)
        *reply = (struct reply){0};
    else if (CMSG_FIRSTHDR(&message))
        memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fd);
    return fd;
}

static bool ask(struct server *server, const struct lease *lease, enum change change, const char *path, const char *other)
{
    struct history *history = &server->command->sandbox->history;
    struct step step = step_of(server, lease);
    struct reply reply;
    if (history->owes_answer) { /* discard the late reply to a request that Python has since repeated */
        int unwanted = receive_reply(history, 0, &reply);
        drop(&unwanted);
        if (history->owes_answer)
            return false;
    }
    char head[] = {(char)change, !slate_of(history, step)};
    struct iovec parts[] = {
        {&server->call.id, sizeof server->call.id},
        {head, sizeof head},
        {(char *)lease->id.bytes, lease->id.length + 1},
        {(char *)server->command->id.bytes, server->command->id.length + 1},
        {(char *)path, strlen(path) + 1},
        {(char *)other, strlen(other)},
    };
    if (sendmsg(history->keeper, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 6}, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        return false;
    int fd = receive_reply(history, AT_ONCE_MS, &reply);
    if (fd >= 0 && reply.room) {
        struct slate *slate = &history->slates[history->next_slate++ % SLATES];
        close_slate(slate);
        *slate = (struct slate){step, fd, reply.room};
    } else {
        drop(&fd);
    }
    return reply.kept;
}

static bool is_skipped(const struct server *server, const struct path *path, size_t *top)
{
    return matcher_tags(server->command->sandbox->rules.skipped, path->text, path->length, top);
}

/* Changes in a skipped folder are recorded once, for the whole folder. If git tracks a file in it, the keeper refuses
   that, and is then asked about each path. */
static bool is_left_out(struct server *server, const struct lease *lease, const struct path *path)
{
    struct history *history = &server->command->sandbox->history;
    struct step step = step_of(server, lease);
    char top[PATH_ROOM];
    size_t length;
    if (!is_skipped(server, path, &length) || !length)
        return false;
    memcpy(top, path->text, length);
    top[length] = 0;
    enum change kept = known(history, step, top);
    if (!kept) {
        kept = ask(server, lease, KEEP_SKIPPED, top, "") ? KEEP_SKIPPED : KEEP_EACH;
        if (!history->owes_answer)
            remember(history, step, top, kept);
    }
    return kept == KEEP_SKIPPED;
}

bool keep(struct server *server, const struct lease *lease, enum change change, const struct path *path)
{
    struct history *history = &server->command->sandbox->history;
    struct step step = step_of(server, lease);
    if (history->keeper < 0 || is_left_out(server, lease, path))
        return true;
    enum change kept = known(history, step, path->text);
    if (change == KEEP_METADATA && kept && kept != KEEP_EACH)
        return true;
    bool needs_no_answer = change == KEEP_MAKE ? write_on_slate(history, step, path)
                                               : change == KEEP_REMOVE && is_just_made(history, step, path->text);
    if (!needs_no_answer && !ask(server, lease, change, path->text, ""))
        return false;
    remember(history, step, path->text, change);
    return true;
}

bool keep_move(struct server *server, const struct lease *lease, const struct path *old, const struct path *new,
               bool replacing)
{
    struct history *history = &server->command->sandbox->history;
    struct step step = step_of(server, lease);
    if (history->keeper < 0)
        return true;
    bool new_is_skipped = is_skipped(server, new, NULL);
    if (new_is_skipped && is_left_out(server, lease, old) && is_left_out(server, lease, new))
        return true;
    bool only_names = !replacing && !new_is_skipped && is_just_made(history, step, old->text);
    forget(history, old->text);
    forget(history, new->text);
    return (only_names && write_on_slate(history, step, new)) || ask(server, lease, KEEP_MOVE, old->text, new->text);
}

void note_made(struct server *server, const struct lease *lease, const struct path *path)
{
    struct history *history = &server->command->sandbox->history;
    if (known(history, step_of(server, lease), path->text) == KEEP_MAKE)
        slot_of(history, path->text)->made = now_ns(CLOCK_MONOTONIC);
}
