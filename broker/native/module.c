/* The loop's Python bindings, documented in _loop.pyi. Each object is a capsule, whose context keeps alive the Python
   objects that its pointers refer to. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include "loop.h"

enum { LONGEST_PATTERN = 1 << 16 };

#define FUNCTION(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)
#define CAPSULE(kind, release) \
    static int as_##kind(PyObject *object, void *place) \
    { \
        return (*(struct kind **)place = PyCapsule_GetPointer(object, #kind)) != NULL; \
    } \
    static void release_##kind(PyObject *capsule) \
    { \
        release(PyCapsule_GetPointer(capsule, #kind)); \
        Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule)); \
    } \
    static PyObject *wrap_##kind(struct kind *it, PyObject *kept) \
    { \
        PyObject *capsule = it ? PyCapsule_New(it, #kind, release_##kind) : PyErr_NoMemory(); \
        if (capsule) \
            PyCapsule_SetContext(capsule, Py_XNewRef(kept)); \
        return capsule; \
    }

static void free_leases(struct leases *leases)
{
    for (size_t n = 0; n < leases->count; n++)
        free(leases->each[n].trees);
    free(leases->each);
    free(leases);
}

static void free_sandbox(struct sandbox *sandbox)
{
    forget_all(&sandbox->history);
    close_slates(&sandbox->history);
    Py_XDECREF((PyObject *)sandbox->rules_owner);
    Py_XDECREF((PyObject *)sandbox->leases_owner);
    free(sandbox);
}

static void free_server(struct server *server)
{
    drop_handles(server);
    free(server);
}

CAPSULE(matcher, matcher_free)
CAPSULE(rules, free)
CAPSULE(leases, free_leases)
CAPSULE(sandbox, free_sandbox)
CAPSULE(command, free)
CAPSULE(server, free_server)

static int as_text(PyObject *object, void *place)
{
    char *bytes;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(object, &bytes, &length))
        return 0;
    *(struct text *)place = (struct text){bytes, (size_t)length};
    return 1;
}

/* Encodes a Pattern's `names` for `matcher_add`. Returns the text's length, or -1. */
static Py_ssize_t spell_pattern(PyObject *names, char *text)
{
    size_t length = 0;
    for (Py_ssize_t n = 0; n < PyTuple_Size(names); n++) {
        PyObject *name = PyTuple_GetItem(names, n);
        Py_ssize_t pieces = PyTuple_Size(name);
        for (Py_ssize_t p = 0; p < pieces || !p; p++) {
            struct text piece = {"", 0};
            if (pieces < 0 || (pieces && !as_text(PyTuple_GetItem(name, p), &piece)))
                return -1;
            if (length + 1 + piece.length > LONGEST_PATTERN)
                return PyErr_SetString(PyExc_ValueError, "a pattern is too long"), -1;
            text[length++] = p ? 0 : '/';
            memcpy(text + length, piece.bytes, piece.length);
            length += piece.length;
        }
    }
    return PyErr_Occurred() ? -1 : (Py_ssize_t)length;
}

FUNCTION(matcher)
{
    char text[LONGEST_PATTERN];
    PyObject *list, *names;
    unsigned tags;
    int exact;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &list))
        return NULL;
    struct matcher *matcher = matcher_new((size_t)PyList_Size(list));
    PyObject *capsule = wrap_matcher(matcher, NULL);
    for (Py_ssize_t n = 0, length; capsule && n < PyList_Size(list); n++)
        if (!PyArg_ParseTuple(PyList_GetItem(list, n), "OIp", &names, &tags, &exact)
            || (length = spell_pattern(names, text)) < 0
            || (!matcher_add(matcher, text, (size_t)length, tags, exact) && !PyErr_NoMemory()))
            Py_CLEAR(capsule);
    return capsule;
}

FUNCTION(rules)
{
    struct rules rules = {0}, *made;
    struct text rows;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&", as_matcher, &rules.forbids_and_trees, as_matcher, &rules.guards, as_matcher,
                          &rules.skipped, as_text, &rows, as_text, &rules.substitutes))
        return NULL;
    rules.rows = (const struct row *)rows.bytes;
    rules.row_count = rows.length / sizeof(struct row);
    if ((made = malloc(sizeof rules)))
        *made = rules;
    return wrap_rules(made, args);
}

static bool read_lease(PyObject *row, struct lease *lease)
{
    PyObject *trees;
    int is_plain, has_opened, lifts_discard;
    if (!PyArg_ParseTuple(row, "O&O&ldpppO&O!", as_text, &lease->id, as_text, &lease->command, &lease->serial,
                          &lease->deadline, &is_plain, &has_opened, &lifts_discard, as_matcher, &lease->paths,
                          &PyTuple_Type, &trees))
        return false;
    lease->is_plain = is_plain;
    lease->has_opened = has_opened;
    lease->lifts_discard = lifts_discard;
    lease->tree_count = (size_t)PyTuple_Size(trees);
    if (!(lease->trees = calloc(lease->tree_count + 1, sizeof *lease->trees)))
        return PyErr_NoMemory();
    for (size_t n = 0; n < lease->tree_count; n++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(trees, (Py_ssize_t)n), "O&ip", as_text, &lease->trees[n].root,
                              &lease->trees[n].fd, &lease->trees[n].is_whole))
            return false;
    return true;
}

FUNCTION(leases)
{
    struct leases *leases = calloc(1, sizeof *leases);
    PyObject *capsule = wrap_leases(leases, args);
    if (capsule && !(leases->each = calloc((size_t)PyTuple_Size(args) + 1, sizeof *leases->each)) && !PyErr_NoMemory())
        Py_CLEAR(capsule);
    for (Py_ssize_t n = 0; capsule && n < PyTuple_Size(args); n++)
        if (!read_lease(PyTuple_GetItem(args, n), &leases->each[leases->count++]))
            Py_CLEAR(capsule);
    return capsule;
}

FUNCTION(judge)
{
    struct rules *rules;
    struct leases *leases;
    struct text command;
    struct path path;
    const char *spelt;
    double now;
    int is_folder;
    size_t top;
    if (!PyArg_ParseTuple(args, "O&O&O&dyp", as_rules, &rules, as_leases, &leases, as_text, &command, &now, &spelt,
                          &is_folder))
        return NULL;
    if (!path_set(&path, spelt))
        Py_RETURN_NONE;
    unsigned tags = tags_of(rules, &path);
    const struct lease *lease = lease_for(leases, command, now, &path, tags, is_folder);
    bool skipped = matcher_tags(rules->skipped, path.text, path.length, &top);
    return Py_BuildValue("yNyIy#", path.text, PyBool_FromLong(floor_reads(tags)), lease ? lease->id.bytes : NULL,
                         tags, skipped ? path.text : NULL, (Py_ssize_t)top);
}

FUNCTION(sandbox)
{
    int own_fds, only_regular, has_users;
    pthread_rwlockattr_t kind;
    if (!PyArg_ParseTuple(args, "ipp", &own_fds, &only_regular, &has_users))
        return NULL;
    struct sandbox *sandbox = calloc(1, sizeof *sandbox);
    if (sandbox) {
        sandbox->own_fds = own_fds;
        sandbox->opens_only_regular = only_regular;
        sandbox->has_users = has_users;
        sandbox->history.keeper = -1;
        pthread_rwlockattr_init(&kind);
        pthread_rwlockattr_setkind_np(&kind, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
        pthread_rwlock_init(&sandbox->reading, &kind);
        pthread_rwlock_init(&sandbox->handing, NULL);
        pthread_mutex_init(&sandbox->changing, NULL);
    }
    return wrap_sandbox(sandbox, NULL);
}

#define WITH(kind, format, ...) \
    struct kind *kind; \
    if (!PyArg_ParseTuple(args, "O&" format, as_##kind, &kind, ##__VA_ARGS__)) \
        return NULL

FUNCTION(lock)
{
    int settled;
    WITH(sandbox, "p", &settled);
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&sandbox->changing);
    if (settled) {
        await_handovers(sandbox);
        sandbox->pythons_turns++;
    }
    Py_END_ALLOW_THREADS
    PyObject *list = PyList_New((Py_ssize_t)sandbox->record_count);
    for (size_t n = 0; n < sandbox->record_count; n++) {
        const struct record *it = &sandbox->records[n];
        PyObject *row = Py_BuildValue("dsiiinyy", it->time, it->command, it->thread, it->number, (int)it->effect,
                                      (Py_ssize_t)it->lease, it->path, it->other);
        if (!list || !row || PyList_SetItem(list, (Py_ssize_t)n, row))
            _exit(1); /* no change may go unlogged: see `record` in changes.c */
        free(it->command);
    }
    sandbox->record_count = 0;
    return list;
}

FUNCTION(unlock)
{
    WITH(sandbox, "");
    sandbox->pythons_turns += sandbox->pythons_turns % 2;
    pthread_mutex_unlock(&sandbox->changing);
    Py_RETURN_NONE;
}

/* Holds a reference to the second argument, and releases the previous one, which no thread uses any more. */
static void own(void **owner, PyObject *args)
{
    PyObject *before = *owner;
    *owner = Py_NewRef(PyTuple_GetItem(args, 1));
    Py_XDECREF(before);
}

FUNCTION(set_rules)
{
    struct rules *rules;
    WITH(sandbox, "O&", as_rules, &rules);
    Py_BEGIN_ALLOW_THREADS
    pthread_rwlock_wrlock(&sandbox->reading);
    sandbox->rules = *rules;
    pthread_rwlock_unlock(&sandbox->reading);
    Py_END_ALLOW_THREADS
    own(&sandbox->rules_owner, args);
    forget_all(&sandbox->history);
    Py_RETURN_NONE;
}

FUNCTION(set_leases)
{
    struct leases *leases;
    int has_mount_points;
    WITH(sandbox, "O&p", as_leases, &leases, &has_mount_points);
    sandbox->leases = *leases;
    own(&sandbox->leases_owner, args);
    sandbox->has_mount_points = has_mount_points;
    close_slates(&sandbox->history);
    Py_RETURN_NONE;
}

FUNCTION(set_keeper)
{
    int fd;
    WITH(sandbox, "i", &fd);
    sandbox->history.keeper = fd;
    Py_RETURN_NONE;
}

FUNCTION(forget)
{
    const char *path = NULL;
    WITH(sandbox, "|y", &path);
    if (path)
        forget(&sandbox->history, path);
    else
        forget_all(&sandbox->history);
    Py_RETURN_NONE;
}

FUNCTION(pause)
{
    int paused;
    WITH(sandbox, "p", &paused);
    sandbox->paused = paused;
    Py_RETURN_NONE;
}

FUNCTION(watch)
{
    unsigned thread;
    int watched;
    WITH(sandbox, "Ip", &thread, &watched);
    sandbox->watched[thread % THREAD_SLOTS] = watched;
    Py_RETURN_NONE;
}

FUNCTION(command)
{
    struct command it = {.starting = true, .turn = PTHREAD_MUTEX_INITIALIZER, .noting = PTHREAD_MUTEX_INITIALIZER}, *made;
    unsigned long long proc_device;
    if (!PyArg_ParseTuple(args, "O&O&liiKO&", as_sandbox, &it.sandbox, as_text, &it.id, &it.serial, &it.listener,
                          &it.root, &proc_device, as_text, &it.merged))
        return NULL;
    it.proc_device = proc_device;
    if ((made = malloc(sizeof it)))
        memcpy(made, &it, sizeof it);
    return wrap_command(made, args);
}

FUNCTION(set_home)
{
    int sees_substitutes;
    unsigned long long each[MOST_DEVICES] = {0}; /* no file has device number 0 */
    WITH(command, "p|KKKK", &sees_substitutes, &each[0], &each[1], &each[2], &each[3]);
    command->sees_substitutes = sees_substitutes;
    for (size_t n = 0; n < MOST_DEVICES; n++)
        command->private_devices[n] = each[n];
    Py_RETURN_NONE;
}

FUNCTION(has_started)
{
    WITH(command, "");
    command->starting = false;
    Py_RETURN_NONE;
}

FUNCTION(floor_calls)
{
    WITH(command, "");
    return PyLong_FromLong(command->floor_calls);
}

FUNCTION(take_last_read)
{
    WITH(command, "");
    pthread_mutex_lock(&command->noting);
    PyObject *path = PyBytes_FromString(command->last_read);
    command->last_read[0] = 0;
    pthread_mutex_unlock(&command->noting);
    return path;
}

FUNCTION(missed)
{
    WITH(command, "");
    char ring[MOST_MISSED][MISSED_ROOM];
    pthread_mutex_lock(&command->noting);
    size_t count = command->missed_count, kept = count < MOST_MISSED ? count : MOST_MISSED;
    memcpy(ring, command->missed, kept * MISSED_ROOM);
    pthread_mutex_unlock(&command->noting);
    PyObject *paths = PyList_New((Py_ssize_t)kept);
    for (size_t n = 0; paths && n < kept; n++) {
        PyObject *path = PyBytes_FromString(ring[(count - 1 - n) % MOST_MISSED]);
        if (!path || PyList_SetItem(paths, (Py_ssize_t)n, path))
            Py_CLEAR(paths);
    }
    return paths;
}

FUNCTION(server)
{
    WITH(command, "");
    struct server *server = malloc(sizeof *server);
    if (server)
        *server = (struct server){.command = command, .opened.fd = -1, .proc = -1, .status = -1, .pidfd = -1};
    return wrap_server(server, args);
}

FUNCTION(serve)
{
    int resume;
    enum event event;
    WITH(server, "p", &resume);
    Py_BEGIN_ALLOW_THREADS
    event = serve(server, resume);
    Py_END_ALLOW_THREADS
    const struct seccomp_notif *call = &server->call;
    const __u64 *a = call->data.args;
    return Py_BuildValue("i(KIiKKKKKK)", (int)event, call->id, call->pid, call->data.nr, a[0], a[1], a[2], a[3], a[4], a[5]);
}

#define ENTRY(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(matcher), ENTRY(rules), ENTRY(leases), ENTRY(judge),
    ENTRY(sandbox), ENTRY(lock), ENTRY(unlock), ENTRY(set_rules), ENTRY(set_leases), ENTRY(set_keeper), ENTRY(forget),
    ENTRY(pause), ENTRY(watch),
    ENTRY(command), ENTRY(set_home), ENTRY(has_started), ENTRY(floor_calls), ENTRY(take_last_read), ENTRY(missed),
    ENTRY(server), ENTRY(serve), {0},
};

#define CONSTANT(name) {#name, name}

static const struct constant {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(NOT_READ), CONSTANT(NOT_CHANGED), CONSTANT(NOT_REMOVED), CONSTANT(IN_FLOOR), CONSTANT(IN_PROJECT),
    CONSTANT(IN_WORKSPACE), CONSTANT(IN_CACHE), CONSTANT(ELSEWHERE), CONSTANT(SUBSTITUTED), CONSTANT(AROUND), CONSTANT(HOSTS_IN_CACHE),
    CONSTANT(IN_IMAGE), CONSTANT(MOUNTED_IN_IMAGE),
    CONSTANT(NAMED_IN_IMAGE), CONSTANT(NAMED), CONSTANT(IGNORED), CONSTANT(IGNORED_IF_FOLDER), CONSTANT(NOT_IGNORED),
    CONSTANT(OPEN), CONSTANT(MKDIR), CONSTANT(UNLINK), CONSTANT(RMDIR), CONSTANT(RENAME), CONSTANT(LINK),
    CONSTANT(CHMOD), CONSTANT(TIMES), CONSTANT(EXECUTE), CONSTANT(ACCESS), CONSTANT(STATUS), CONSTANT(OWN_IDS),
    CONSTANT(GONE), CONSTANT(UNUSUAL), CONSTANT(WATCHED), CONSTANT(RECORDS), CONSTANT(CROWDED),
    CONSTANT(CHANGED), CONSTANT(OPENED), CONSTANT(EMPTIED), CONSTANT(CREATED), CONSTANT(MADE_FOLDER),
    CONSTANT(REMOVED), CONSTANT(RENAMED), CONSTANT(LINKED),
    CONSTANT(KEEP_MAKE), CONSTANT(KEEP_METADATA), CONSTANT(KEEP_REMOVE), CONSTANT(KEEP_WRITE), CONSTANT(KEEP_MOVE),
    CONSTANT(KEEP_SWAP), CONSTANT(KEEP_SKIPPED), CONSTANT(AT_ONCE_MS),
};

static int add_constants(PyObject *module)
{
    for (size_t n = 0; n < sizeof constants / sizeof *constants; n++)
        if (PyModule_AddIntConstant(module, constants[n].name, constants[n].value))
            return -1;
    return 0;
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)add_constants}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_loop", .m_methods = functions, .m_slots = slots};

PyMODINIT_FUNC PyInit__loop(void)
{
    return PyModuleDef_Init(&definition);
}
