/* Receives a command's trapped calls and dispatches each to its handler. Any number of threads may do so at once. */
#include "loop.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>

enum { CROWDINGS = 16 }; /* how often calls must queue up before more threads are started */

double seconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static bool has_call(const struct command *command, int milliseconds)
{
    struct pollfd listener = {.fd = command->listener, .events = POLLIN};
    while (poll(&listener, 1, milliseconds) < 0 && errno == EINTR)
        continue;
    return listener.revents & POLLIN;
}

static bool take_call(struct server *server)
{
    memset(&server->call, 0, sizeof server->call);
    return !ioctl(server->command->listener, SECCOMP_IOCTL_NOTIF_RECV, &server->call);
}

/* Before Linux 6.11, NOTIF_RECV blocks for ever once the last process has exited, so poll first. A kernel with
   OPEN_ONLY_REGULAR is newer than that, and needs no poll. */
static bool next_call(struct server *server)
{
    struct command *command = server->command;
    if (command->sandbox->opens_only_regular && take_call(server))
        return true;
    bool taken = false;
    while (!taken && has_call(command, -1)) {
        pthread_mutex_lock(&command->turn);
        taken = (!command->is_crowded || has_call(command, 0)) && take_call(server);
        pthread_mutex_unlock(&command->turn);
    }
    return taken;
}

/* Counts how often another call is already waiting. Until the command is crowded, only this thread serves it. */
static void look_for_crowd(struct server *server)
{
    if (server->command->is_crowded || server->last_caller == server->call.pid)
        return;
    server->last_caller = server->call.pid;
    server->crowdings += has_call(server->command, 0);
}

static bool is_change(const struct server *server)
{
    enum operation operation = server->row.operation;
    if (operation == OPEN)
        return argument(server, server->row.flags) & O_ACCMODE;
    return operation < EXECUTE;
}

static bool serve_unchanging(struct server *server)
{
    switch (server->row.operation) {
    case OPEN: return serve_read(server);
    case STATUS: return server->command->sandbox->has_users && serve_status(server);
    case OWN_IDS: return !is_another_user(server) && let_continue(server);
    default: return serve_look(server);
    }
}

void await_handovers(struct sandbox *sandbox)
{
    pthread_rwlock_wrlock(&sandbox->handing);
    pthread_rwlock_unlock(&sandbox->handing);
}

static bool find_row(struct server *server)
{
    const struct rules *rules = &server->command->sandbox->rules;
    unsigned number = (unsigned)server->call.data.nr;
    server->row = number < rules->row_count ? rules->rows[number] : (struct row){0};
    return server->row.operation != OTHER;
}

/* Never holds `reading` while it waits for `changing`: Python takes them in the other order to replace the rules. */
static bool handle(struct server *server)
{
    struct sandbox *sandbox = server->command->sandbox;
    pthread_rwlock_rdlock(&sandbox->reading);
    bool served = find_row(server), changes = served && is_change(server);
    if (served && !changes)
        served = !sandbox->paused && serve_unchanging(server);
    pthread_rwlock_unlock(&sandbox->reading);
    if (!changes) {
        server->command->floor_calls += served;
        return served;
    }
    pthread_mutex_lock(&sandbox->changing);
    size_t records = sandbox->record_count;
    served = !sandbox->paused && find_row(server) && records < MOST_RECORDS && serve_change(server);
    server->has_news = !records && sandbox->record_count;
    server->command->floor_calls += served && records == sandbox->record_count;
    if (server->opened.fd >= 0)
        pthread_rwlock_rdlock(&sandbox->handing);
    pthread_mutex_unlock(&sandbox->changing);
    if (server->opened.fd >= 0) { /* outside `changing`: the woken caller may preempt us, and others need not wait */
        hand_over(server, server->opened.fd, server->opened.flags, server->opened.may_be_run);
        server->opened.fd = -1;
        pthread_rwlock_unlock(&sandbox->handing);
    }
    return served;
}

/* With `resume`, starts with the call for which it last returned WATCHED. */
enum event serve(struct server *server, bool resume)
{
    struct command *command = server->command;
    for (;; resume = false) {
        if (!resume && server->has_news) {
            server->has_news = false;
            return RECORDS;
        }
        if (!resume && server->crowdings == CROWDINGS && !command->is_crowded) {
            command->is_crowded = true;
            return CROWDED;
        }
        if (!resume && !next_call(server))
            return GONE;
        if (!resume)
            look_for_crowd(server);
        if (!resume && (command->starting || command->sandbox->watched[server->call.pid % THREAD_SLOTS]))
            return WATCHED;
        if (!handle(server))
            return UNUSUAL;
    }
}
