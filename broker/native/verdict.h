/* Decides what the loop may allow by itself: yes, or "ask Python". Does no I/O. snapshot.py builds its data. */
#pragma once

#include "matcher.h"
#include "path.h"

enum path_tag {
    NOT_READ = 1,      /* a forbid or a guard applies to reading the path */
    NOT_CHANGED = 2,   /* likewise, to changing it */
    NOT_REMOVED = 4,   /* likewise, to removing it */
    IN_FLOOR = 8,      /* the floor allows reading it */
    IN_PROJECT = 16,   /* it may carry the label `private` */
    IN_WORKSPACE = 32,
    IN_CACHE = 64,
    ELSEWHERE = 128,   /* if it is missing, Python must answer */
    SUBSTITUTED = 256, /* the cache may hold a substitute for it */
    AROUND = 512,      /* if it is missing, the host may have it */
    HOSTS_IN_CACHE = 1024, /* it lies in a tree of the host's that is mounted in a cache, and so not IN_CACHE */
    IN_IMAGE = 2048,
    MOUNTED_IN_IMAGE = 4096, /* and so not IN_IMAGE */
};

enum naming { NAMED = 1, IGNORED = 2, IGNORED_IF_FOLDER = 4, NOT_IGNORED = 8, NAMED_IN_IMAGE = 16 };

struct text {
    const char *bytes;
    size_t length;
};

/* A row of calls.py: the position of each argument. One that the call lacks has a position of 6 or more. */
struct row {
    unsigned char operation, folder, path, new_folder, new_path, flags, value;
};

struct rules {
    const struct row *rows; /* indexed by system call number */
    size_t row_count;
    const struct matcher *forbids_and_trees;
    const struct matcher *guards; /* matched against the lower-case path */
    const struct matcher *skipped;
    struct text substitutes; /* the folder that holds the substitutes */
};

struct tree {
    struct text root;
    int fd, is_whole; /* the command's own mount there shows the same files */
};

struct lease {
    struct text id, command; /* an empty `command` means every command */
    long serial;
    double deadline;
    bool is_plain; /* Python need not count its uses, nor ask before the first */
    bool has_opened;
    bool lifts_discard; /* its paths go to the host, and get no substitute */
    const struct matcher *paths;
    struct tree *trees; /* the writable ones, deepest first */
    size_t tree_count;
};

/* In the order in which decide() prefers them. */
struct leases {
    struct lease *each;
    size_t count;
};

unsigned tags_of(const struct rules *rules, const struct path *path);

static inline bool floor_reads(unsigned tags)
{
    return tags & IN_FLOOR && !(tags & NOT_READ);
}

/* The lease that decide() would choose for a change of this path, or NULL. */
const struct lease *lease_for(const struct leases *leases, struct text command, double now, const struct path *path,
                              unsigned tags, bool is_folder);

bool lifts_discard(const struct leases *leases, struct text command, const struct path *path);

const struct tree *tree_for(const struct lease *lease, const struct path *path);
