/* For libFuzzer: holds the native loop's matcher and its handling of paths to slow, plain ones. scripts/fuzz runs it.

   An input is lines. The first two are a folder and a path as a command spells it, and the others are patterns. */
#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "verdict.h"

enum { MOST = 2 * PATH_ROOM, MOST_PATTERNS = 16, MOST_STARS = 4 };

struct names {
    size_t count;
    struct text each[MOST];
};

static void split(struct text text, struct names *names)
{
    for (size_t start = 0, end = 0; end <= text.length; start = ++end) {
        while (end < text.length && text.bytes[end] != '/')
            end++;
        names->each[names->count++] = (struct text){text.bytes + start, end - start};
    }
}

static bool is(struct text name, const char *word)
{
    return name.length == strlen(word) && !memcmp(name.bytes, word, name.length);
}

static bool fits(const char *want, size_t wanted, const char *name, size_t length)
{
    if (!wanted)
        return !length;
    for (size_t n = 0; !*want && n <= length; n++)
        if (fits(want + 1, wanted - 1, name + n, length - n))
            return true;
    return length && *want == *name && fits(want + 1, wanted - 1, name + 1, length - 1);
}

static bool matches(const struct text *want, size_t wanted, const struct text *names, size_t count)
{
    if (!wanted)
        return !count;
    for (size_t n = 0; !want->length && n <= count; n++)
        if (matches(want + 1, wanted - 1, names + n, count - n))
            return true;
    return count && want->length && fits(want->bytes, want->length, names->bytes, names->length)
        && matches(want + 1, wanted - 1, names + 1, count - 1);
}

/* Checks a path that was made of these names, and leaves only those in `names` that it has. */
static void check_path(const struct path *path, struct names *names, bool may_go_up)
{
    size_t kept = 0, length = 0, folder = 0;
    for (size_t n = 0; n < names->count; n++)
        if (is(names->each[n], "..")) {
            assert(may_go_up);
            kept -= kept > 0;
        } else if (names->each[n].length && !is(names->each[n], ".")) {
            names->each[kept++] = names->each[n];
        }
    names->count = kept;
    for (size_t n = 0; n < kept; n++) {
        assert(path->text[folder = length] == '/');
        assert(!memcmp(path->text + length + 1, names->each[n].bytes, names->each[n].length));
        length += 1 + names->each[n].length;
        assert(path_is_under(path, path->text, length) && !path_is_under(path, path->text, length - 1) == (length - 1 > folder));
    }
    assert(path->length == length && path->folder == folder && strlen(path->text) == length && length < PATH_ROOM);
}

static void check_patterns(const struct path *path, const struct names *names, struct text *lines, size_t count)
{
    static struct names want;
    struct matcher *matcher = matcher_new(count);
    unsigned expected = 0;
    size_t shortest = path->length, found;
    for (size_t n = 0; n < count; n++) {
        size_t stars = 0, length = lines[n].length;
        char *text = malloc(length);
        for (size_t at = 0; at < length; at++) {
            text[at] = !at ? '/' : lines[n].bytes[at] == '*' ? 0 : lines[n].bytes[at];
            stars += !text[at] || (at && text[at] == '/' && text[at - 1] == '/');
        }
        bool exact = length && lines[n].bytes[0] == '=';
        bool is_quick = !stars || (stars <= MOST_STARS && path->length < 64); /* the plain way is exponential */
        assert(matcher_add(matcher, text, length, is_quick ? 1u << n : 0, exact));
        want.count = 0;
        if (length)
            split((struct text){text + 1, length - 1}, &want);
        exact &= want.count && want.each[want.count - 1].length;
        for (size_t some = 0, end = 0; is_quick && some <= names->count; end += 1 + names->each[some++].length)
            if ((!exact || some == names->count) && matches(want.each, want.count, names->each, some)) {
                expected |= 1u << n;
                shortest = end < shortest ? end : shortest;
                break;
            }
        shortest = is_quick ? shortest : 0;
        free(text);
    }
    assert(matcher_tags(matcher, path->text, path->length, &found) == expected && (found == shortest || !shortest));
    struct rules rules = {.forbids_and_trees = matcher, .guards = matcher};
    assert((tags_of(&rules, path) & expected) == expected);
    matcher_free(matcher);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct names names;
    static struct path path;
    struct text lines[2 + MOST_PATTERNS] = {{0}};
    size_t count = 0;
    if (size >= MOST - 2)
        return -1;
    for (const char *at = (const char *)data, *end = at + size, *next; at < end && count < 2 + MOST_PATTERNS; at = next + 1) {
        next = memchr(at, '\n', (size_t)(end - at)) ?: end;
        lines[count++] = (struct text){at, (size_t)(next - at)};
    }
    if (count < 2)
        return -1;
    char *folder = strndup(lines[0].bytes, lines[0].length), *spelt = strndup(lines[1].bytes, lines[1].length);
    names.count = 0;
    split((struct text){folder, strlen(folder)}, &names);
    if (path_fold(&path, folder))
        check_path(&path, &names, true);
    names.count = 0;
    split((struct text){folder, strlen(folder)}, &names);
    split((struct text){spelt, strlen(spelt)}, &names);
    if (path_set(&path, folder) && path_extend(&path, spelt)) {
        struct text last = names.each[names.count - 1];
        check_path(&path, &names, false);
        assert(is(last, path_name(&path)));
        check_patterns(&path, &names, lines + 2, count - 2);
    }
    free(folder);
    free(spelt);
    return 0;
}
