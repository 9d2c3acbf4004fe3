/* A trigram index: each pattern is hashed by three consecutive literal bytes that every matching path must contain. So
   the time for a path hardly depends on the number of patterns. */
#include "matcher.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { RUN = 3, RUNS_TRIED = 4, PIECE = 8 };

struct pattern {
    struct pattern *next;
    size_t length;
    size_t piece, piece_length; /* offset and length of the literal substring that it is indexed by */
    unsigned tags;
    bool exact;
    char text[];
};

struct bucket {
    struct pattern *first;
    size_t count;
};

struct matcher {
    size_t room, mask;
    struct bucket unfiled, buckets[];
};

struct matcher *matcher_new(size_t room)
{
    size_t count = 16;
    while (count < 4 * room && count < 1 << 20)
        count *= 2;
    struct matcher *matcher = calloc(1, sizeof *matcher + count * sizeof(struct bucket));
    if (matcher) {
        matcher->room = room;
        matcher->mask = count - 1;
    }
    return matcher;
}

static void empty(struct bucket *bucket)
{
    for (struct pattern *each = bucket->first, *next; each; each = next) {
        next = each->next;
        free(each);
    }
}

void matcher_free(struct matcher *matcher)
{
    empty(&matcher->unfiled);
    for (size_t n = 0; n <= matcher->mask; n++)
        empty(&matcher->buckets[n]);
    free(matcher);
}

static size_t bucket_of(const struct matcher *matcher, const char *run)
{
    const unsigned char *bytes = (const unsigned char *)run;
    uint64_t key = (uint64_t)bytes[0] << 16 | (uint64_t)bytes[1] << 8 | bytes[2];
    return (size_t)(key * 0x9E3779B1u >> 16) & matcher->mask;
}

static bool is_literal(const char *run)
{
    return !memchr(run, 0, RUN) && !(run[1] == '/' && (run[0] == '/' || run[2] == '/'));
}

bool matcher_add(struct matcher *matcher, const char *text, size_t length, unsigned tags, bool exact)
{
    for (; length && text[length - 1] == '/'; length--)
        exact = false;
    struct pattern *pattern = matcher->room ? malloc(sizeof *pattern + length) : NULL;
    if (!pattern)
        return false;
    /* Try trigrams from the end, since most patterns share a prefix. */
    struct bucket *emptiest = NULL;
    size_t piece = 0, piece_end = 0;
    for (size_t end = length, tried = 0; end >= RUN && tried < RUNS_TRIED; end--)
        if (is_literal(text + end - RUN)) {
            struct bucket *bucket = &matcher->buckets[bucket_of(matcher, text + end - RUN)];
            if (!emptiest || bucket->count < emptiest->count) {
                emptiest = bucket;
                piece_end = end;
            }
            tried++;
        }
    if (emptiest)
        for (piece = piece_end - RUN; piece && piece_end - piece < PIECE && is_literal(text + piece - 1);)
            piece--;
    emptiest = emptiest ? emptiest : &matcher->unfiled;
    pattern->piece = piece;
    pattern->piece_length = piece_end - piece;
    pattern->next = emptiest->first;
    pattern->length = length;
    pattern->tags = tags;
    pattern->exact = exact;
    memcpy(pattern->text, text, length);
    emptiest->first = pattern;
    emptiest->count++;
    matcher->room--;
    return true;
}

/* This and `match` backtrack only to the latest star. That is sufficient, and avoids exponential time. */
static bool name_fits(const char *want, const char *want_end, const char *name, const char *name_end)
{
    const char *after_star = NULL, *resumed = NULL;
    while (name < name_end) {
        if (want < want_end && !*want) {
            after_star = ++want;
            resumed = name;
        } else if (want < want_end && *want == *name) {
            want++;
            name++;
        } else if (after_star) {
            want = after_star;
            name = ++resumed;
        } else {
            return false;
        }
    }
    while (want < want_end && !*want)
        want++;
    return want == want_end;
}

static const char *end_of_name(const char *slash, const char *end)
{
    const char *next = memchr(slash + 1, '/', (size_t)(end - slash - 1));
    return next ? next : end;
}

/* Where in the path the pattern's earliest match ends, or NULL. */
static const char *match(const struct pattern *pattern, const char *path, const char *end)
{
    const char *want = pattern->text, *want_end = want + pattern->length;
    const char *after_star = NULL, *resumed = NULL;
    for (;;) {
        if (want == want_end && (!pattern->exact || path == end))
            return path;
        const char *want_next = want < want_end ? end_of_name(want, want_end) : NULL;
        if (want_next == want + 1) {
            after_star = want = want_next;
            resumed = path;
        } else if (path == end) {
            return NULL;
        } else if (want_next && name_fits(want + 1, want_next, path + 1, end_of_name(path, end))) {
            want = want_next;
            path = end_of_name(path, end);
        } else if (after_star) {
            want = after_star;
            path = resumed = end_of_name(resumed, end);
        } else {
            return NULL;
        }
    }
}

/* The tags of the bucket's matching patterns. Tries only those whose piece ends at offset `at` of the path. */
static unsigned tags_in(const struct bucket *bucket, const char *path, size_t length, size_t at, size_t *shortest)
{
    unsigned tags = 0;
    for (const struct pattern *each = bucket->first; each; each = each->next) {
        if (each->piece_length > at || memcmp(path + at - each->piece_length, each->text + each->piece, each->piece_length))
            continue;
        const char *end = match(each, path, path + length);
        if (end) {
            tags |= each->tags;
            if (shortest && (size_t)(end - path) < *shortest)
                *shortest = (size_t)(end - path);
        }
    }
    return tags;
}

unsigned matcher_tags(const struct matcher *matcher, const char *path, size_t length, size_t *shortest)
{
    if (shortest)
        *shortest = length;
    unsigned tags = tags_in(&matcher->unfiled, path, length, 0, shortest);
    for (size_t at = RUN; at <= length; at++)
        tags |= tags_in(&matcher->buckets[bucket_of(matcher, path + at - RUN)], path, length, at, shortest);
    return tags;
}
