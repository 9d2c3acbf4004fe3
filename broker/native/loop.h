/* The native loop's state, and the functions that its files share.

   Each handler returns whether it has answered the call. If not, the command has seen nothing and no file has changed,
   so Python can decide the call from the start. */
#pragma once

#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/stat.h>

#include "verdict.h"

enum { MOST_DEVICES = 4, MOST_RECORDS = 2048, KNOWN_PATHS = 4096, SLATES = 8, THREAD_SLOTS = 4096 };

enum operation { OTHER, OPEN, MKDIR, UNLINK, RMDIR, RENAME, LINK, CHMOD, TIMES, EXECUTE, ACCESS, STATUS, OWN_IDS };
enum event {
    GONE,    /* the command's last process has exited */
    UNUSUAL, /* Python's handlers must decide the call */
    WATCHED, /* Python must hear of the call before it is answered */
    RECORDS, /* there are changes to log */
    CROWDED, /* calls keep queueing up, so more threads are needed */
};
enum effect { CHANGED, OPENED, EMPTIED, CREATED, MADE_FOLDER, REMOVED, RENAMED, LINKED };
enum change { KEEP_MAKE = 1, KEEP_METADATA, KEEP_REMOVE, KEEP_WRITE, KEEP_MOVE, KEEP_SWAP, KEEP_SKIPPED, KEEP_EACH };
enum { AT_ONCE_MS = 15 }; /* these and `enum change` mirror keeper_protocol.py */

struct record {
    double time;
    int thread, number;
    enum effect effect;
    size_t lease;
    char *command, *path, *other; /* in one allocation */
};

struct step {
    long lease, command;
};

struct known {
    struct step step;
    enum change kept; /* KEEP_EACH is never sent: it marks a skipped folder with files that git tracks */
    int64_t made; /* when the step made the file, or 0 */
    char *path;
};

struct slate {
    struct step step;
    int fd;
    size_t room; /* bytes left, or 0 if closed */
};

struct history {
    int keeper; /* the socket, or negative if no history is kept */
    bool owes_answer;
    size_t next_slate;
    struct slate slates[SLATES];
    struct known known[KNOWN_PATHS];
};

struct sandbox {
    int own_fds;
    bool opens_only_regular, has_users;
    atomic_bool paused;
    atomic_uint pythons_turns; /* incremented when a Python handler takes or releases `changing`: odd while held */
    atomic_bool watched[THREAD_SLOTS]; /* by thread id modulo THREAD_SLOTS: Python must see its next call */

    pthread_rwlock_t reading; /* held for each call, so that none is answered under rules that were replaced */
    struct rules rules;
    void *rules_owner, *leases_owner; /* the Python objects that keep their memory alive. Only module.c uses them */

    pthread_rwlock_t handing; /* read-locked while we hold a writable descriptor that the caller is yet to get */

    pthread_mutex_t changing; /* held for each change, and by every Python handler. It guards all below */
    struct leases leases;
    bool has_mount_points;
    struct history history;
    size_t record_count;
    struct record records[MOST_RECORDS];
};

enum { MOST_MISSED = 64, MISSED_ROOM = 256 };

struct command {
    struct sandbox *sandbox;
    struct text id;
    long serial;
    int listener, root;
    dev_t proc_device;
    struct text merged; /* the symlinks into /usr, as NUL-terminated strings such as "/bin/" */
    _Atomic dev_t private_devices[MOST_DEVICES];
    atomic_bool sees_substitutes;
    atomic_bool starting;
    atomic_long floor_calls;

    atomic_bool is_crowded; /* several threads serve it, from now on */
    pthread_mutex_t turn;   /* makes poll and NOTIF_RECV one step */

    pthread_mutex_t noting; /* guards all below */
    char last_read[PATH_ROOM];
    char missed[MOST_MISSED][MISSED_ROOM]; /* a ring */
    size_t missed_count;
};

/* One serving thread, with its current call. */
struct server {
    struct command *command;
    struct seccomp_notif call;
    struct row row;
    struct {
        int fd, flags;
        bool may_be_run;
    } opened; /* for writing, and still to be handed over */
    bool has_news;
    unsigned last_caller, crowdings;
    unsigned thread; /* the owner of the descriptors below, which never refer to a later thread with the same id */
    int proc, status, pidfd;
};

/* loop.c */
enum event serve(struct server *server, bool resume);
void await_handovers(struct sandbox *sandbox); /* needs `changing` */
double seconds(clockid_t clock);

/* caller.c */
static inline bool has_argument(unsigned position)
{
    return position < 6;
}

void drop(int *fd);
uint64_t argument(const struct server *server, unsigned position);
int folder_argument(const struct server *server, unsigned position);
bool read_memory(const struct server *server, uint64_t address, void *buffer, size_t size);
bool read_string(const struct server *server, uint64_t address, char *buffer, size_t room);
int copy_descriptor(struct server *server, int number);
int open_start(struct server *server, int folder);
bool path_of_start(struct server *server, int folder, struct path *path);
bool path_of_own(const struct sandbox *sandbox, int fd, struct path *path);
int reopen(const struct sandbox *sandbox, int fd, int flags);
int open_scoped(int folder, const char *path, uint64_t flags, uint64_t resolve);
bool is_private_device(const struct command *command, dev_t device);
bool may_be_marked(int fd);
bool adopt_umask(struct server *server);
bool may_have_open(struct server *server, const struct statx *file);
bool still_waits(const struct server *server);
bool answer(const struct server *server, int value, int error);
bool let_continue(const struct server *server);
bool hand_over(const struct server *server, int fd, int flags, bool may_be_run);
void drop_handles(struct server *server);

/* reads.c */
bool serve_read(struct server *server);
bool serve_look(struct server *server);

/* users.c */
bool is_another_user(const struct server *server);
bool serve_status(struct server *server);

/* changes.c: the caller holds `changing` */
bool serve_change(struct server *server);

/* history.c: the caller holds `changing` */
bool keep(struct server *server, const struct lease *lease, enum change change, const struct path *path);
bool keep_move(struct server *server, const struct lease *lease, const struct path *old, const struct path *new,
               bool replacing);
void note_made(struct server *server, const struct lease *lease, const struct path *path);
void forget(struct history *history, const char *path);
void forget_all(struct history *history);
void close_slates(struct history *history);
