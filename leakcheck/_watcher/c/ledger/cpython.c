/* Reads the calling thread's Python frames, which stand still while it is in a C call. All of the watcher that
 * depends on CPython's version is in this file.
 *
 * Taking the GIL here could deadlock with a library's lock, and Python's headers may be absent. So, like
 * faulthandler, this reads the interpreter's own structures. Under an interpreter whose layout it does not know, it
 * reads nothing: calls are still watched, and the report says that stacks have no Python frames.
 *
 * To add a version, add a row to `python_layouts`. tests/leakcheck/native/python_layout.c prints the numbers. */
#include "ledger/ledger.h"

extern const unsigned long Py_Version IF_LOADED;
extern const char PyCode_Type[] IF_LOADED, PyFrame_Type[] IF_LOADED;
int Py_IsInitialized(void) IF_LOADED;
char *PyGILState_GetThisThreadState(void) IF_LOADED;
int PyCode_Addr2Line(const char *code, int offset) IF_LOADED;
void _Py_DecRefShared(void *object) IF_LOADED; /* Only in free-threaded builds, whose layout differs. */

/* These offsets, in bytes, are the same in every version that we know. */
enum { OBJECT_TYPE = 8, TYPE_BASIC_SIZE = 32, STRING_LENGTH = 16, STRING_STATE = 32 };
enum { CODE_FILE = 112, CODE_NAME = 128, FRAME_INSTRUCTION = 56 };
/* These are the positions of the bit fields in a string's state. */
enum { WIDTH_SHIFT = 2, COMPACT_SHIFT = 5, ASCII_SHIFT = 6 };
/* A frame with a higher owner marks a call from C, and runs no Python code. */
enum { LAST_PYTHON_OWNER = 2 };
/* From 3.14, a frame's reference to its code has flags in these bits. Before that they are zero. */
enum { REFERENCE_TAGS = 3 };

static const struct python_layout {
    int minor_version;
    int thread_c_frame; /* This is 0 where the thread state holds the frame itself. */
    int current_frame, frame_code, frame_previous, frame_owner, frame_object_bytes, code_instructions;
    int ascii_data, other_data;
} python_layouts[] = {
    {11, 56, 8, 32, 48, 69, 120, 184, 48, 72},
    {12, 56, 0, 0, 8, 70, 120, 192, 40, 56},
    {13, 0, 72, 0, 8, 70, 136, 200, 40, 56},
    {14, 0, 72, 0, 8, 74, 152, 208, 40, 56},
    {15, 0, 72, 0, 8, 74, 152, 208, 40, 56},
};

static const struct python_layout *layout; /* This stays NULL unless we can read this interpreter's frames. */
static const char *frames_note;
static struct extent interpreter;

static long basic_size(const char *type) { return *(const long *)(type + TYPE_BASIC_SIZE); }

static const struct python_layout *matching_layout(void) {
    if (!&Py_Version || !PyCode_Type || !PyFrame_Type) return NULL;
    int major = (Py_Version >> 24) & 0xFF, minor = (Py_Version >> 16) & 0xFF;
    for (const struct python_layout *row = python_layouts; row < python_layouts + COUNT(python_layouts); row++) {
        if (major != 3 || minor != row->minor_version) continue;
        /* The interpreter states the sizes of its own types, which reveals other fields, as with Py_TRACE_REFS. */
        if (basic_size(PyCode_Type) == row->code_instructions && basic_size(PyFrame_Type) == row->frame_object_bytes)
            return row;
    }
    return NULL;
}

__attribute__((constructor)) static void find_interpreter(void) {
    if (!PyCode_Addr2Line) return;
    interpreter = extent_around((word)PyCode_Addr2Line);
    if (_Py_DecRefShared)
        frames_note = "Native stacks have no Python frames, because the watcher cannot read a free-threaded Python's.";
    else if (!(layout = matching_layout()))
        frames_note = "Native stacks have no Python frames, because the watcher does not know this version or build"
                      " of Python. It knows CPython 3.11 to 3.15.";
}

/* Returns a sentence for the report if this is a Python whose frames we cannot read, and otherwise NULL. */
const char *python_frames_note(void) { return frames_note; }

struct string {
    const char *data;
    size_t length, width;
};

static const char *field(const char *object, int offset) { return *(const char *const *)(object + offset); }

static const char *code_of(const char *frame) {
    return (const char *)((word)field(frame, layout->frame_code) & ~(word)REFERENCE_TAGS);
}

static bool runs_python_code(const char *frame) {
    if (frame[layout->frame_owner] > LAST_PYTHON_OWNER) return false;
    const char *code = code_of(frame); /* A frame that is being cleared may have none. */
    return code && field(code, OBJECT_TYPE) == PyCode_Type;
}

static const char *first_with_code(const char *frame) {
    while (frame && !runs_python_code(frame)) frame = field(frame, layout->frame_previous);
    return frame;
}

static const char *caller_of(const char *frame) { return first_with_code(field(frame, layout->frame_previous)); }

/* An exiting interpreter frees the states of its daemon threads, even of one that is in a watched call. It first
 * says that it is no longer initialized. So a thread announces that it is reading before it asks, and from then on
 * `free` and `munmap` wait for the readers while the interpreter is exiting. Call stop_reading after each call. */
static const char *start_reading(void) {
    if (!layout) return NULL;
    FOR_ROWS(row, before_reading_python) (*row)();
    ledger->python_readers++;
    /* Py_IsInitialized is a plain load, which Arm may perform before other threads can see the announcement. */
    atomic_thread_fence(memory_order_seq_cst);
    if (!Py_IsInitialized()) return NULL;
    const char *holder = PyGILState_GetThisThreadState();
    if (holder && layout->thread_c_frame) holder = field(holder, layout->thread_c_frame);
    return holder ? first_with_code(field(holder, layout->current_frame)) : NULL;
}

static void stop_reading(void) {
    if (layout) ledger->python_readers--;
}

/* Reading takes microseconds. A reader that a signal handler has jumped out of never stops, so we give up once. */
void wait_for_python_readers(void) {
    static atomic_int milliseconds_left = 2000;
    if (LIKELY(!layout || !state || ledger->python_readers <= 0) || Py_IsInitialized()) return;
    int error = errno;
    while (ledger->python_readers > 0 && milliseconds_left > 0) {
        kernel(SYS_nanosleep, &(struct timespec){.tv_nsec = 1000000}, 0L);
        milliseconds_left--;
    }
    errno = error;
}

static struct string string_of(const char *frame, int offset) {
    const char *object = field(code_of(frame), offset);
    unsigned bits = *(const unsigned *)(object + STRING_STATE);
    bool is_compact = (bits >> COMPACT_SHIFT) & 1, is_ascii = (bits >> ASCII_SHIFT) & 1;
    if (!is_compact) return (struct string){"???", 3, 1};
    return (struct string){object + (is_ascii ? layout->ascii_data : layout->other_data),
                           *(const size_t *)(object + STRING_LENGTH), (bits >> WIDTH_SHIFT) & 7};
}

static int line_of(const char *frame) {
    const char *code = code_of(frame);
    int line = PyCode_Addr2Line(code, field(frame, FRAME_INSTRUCTION) - (code + layout->code_instructions));
    return line > 0 ? line : 0;
}

static uint32_t character(struct string string, size_t index) {
    if (string.width == 1) return ((const uint8_t *)string.data)[index];
    return string.width == 2 ? ((const uint16_t *)string.data)[index] : ((const uint32_t *)string.data)[index];
}

bool python_is_exiting(void) { return Py_IsInitialized && !Py_IsInitialized() && PyGILState_GetThisThreadState(); }

bool is_in_python(word address) { return address >= interpreter.start && address < interpreter.end; }

/* This hashes the frames' names and lines, since a code object's address is reused once it is freed. */
static OUT_OF_LINE uint64_t hash_frames(void) {
    uint64_t hash = 0;
    const char *frame = start_reading();
    for (size_t depth = 0; frame && depth < num_callers; depth++, frame = caller_of(frame)) {
        struct string name = string_of(frame, CODE_NAME), file = string_of(frame, CODE_FILE);
        hash = hash_bytes(hash_word(hash, line_of(frame)), name.data, name.length * name.width);
        hash = hash_bytes(hash, file.data, file.length * file.width);
    }
    stop_reading();
    return hash;
}

uint64_t python_hash(void) { return layout ? hash_frames() : 0; }

static void put_python_string(struct text *text, struct string string) {
    put(text, "\"");
    for (size_t index = 0; index < string.length; index++) {
        uint32_t point = character(string, index);
        if (point < ' ' || point > '~' || point == '"' || point == '\\')
            put_escape(text, point);
        else
            put_bytes(text, &(char){point}, 1);
    }
    put(text, "\",");
}

void put_python_frames(struct text *text) {
    const char *frame = start_reading();
    for (size_t depth = 0; frame && depth < num_callers; depth++, frame = caller_of(frame)) {
        put(text, depth ? ",[" : "[");
        put_python_string(text, string_of(frame, CODE_NAME));
        put_python_string(text, string_of(frame, CODE_FILE));
        put_json(text, "%u]", line_of(frame));
    }
    stop_reading();
}
