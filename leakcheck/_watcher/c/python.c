/* Reads the calling thread's Python frames, which stand still while it is in a C call.
 * Taking the GIL here could deadlock with a library's lock, and Python's headers may be absent. So, like
 * faulthandler, this reads the interpreter's own structures, of the versions whose layout it knows. */
#include "watcher.h"

#define IF_LOADED __attribute__((weak, visibility("default")))
extern const unsigned long Py_Version IF_LOADED;
extern const char PyCode_Type[] IF_LOADED;
int Py_IsInitialized(void) IF_LOADED;
char *PyGILState_GetThisThreadState(void) IF_LOADED;
int PyCode_Addr2Line(const char *code, int offset) IF_LOADED;
void _Py_DecRefShared(void *object) IF_LOADED; /* Only in free-threaded builds, whose layout differs. */
void _Py_ForgetReference(void *object) IF_LOADED; /* Likewise, with Py_TRACE_REFS. */

/* Offsets in bytes. */
enum { OBJECT_TYPE = 8, STRING_LENGTH = 16, STRING_STATE = 32, CODE_FILE = 112, CODE_NAME = 128, FRAME_INSTRUCTION = 56 };
enum { OWNED_BY_C_STACK = 3, FIRST_VERSION = 0x030B };
static const struct layout {
    int thread_c_frame; /* 0 where the thread state holds the frame itself. */
    int current_frame, frame_code, frame_previous, frame_owner, code_instructions, ascii_data, other_data;
} layouts[] = {
    {56, 8, 32, 48, 69, 184, 48, 72}, /* 3.11 */
    {56, 0, 0, 8, 70, 192, 40, 56},   /* 3.12 */
    {0, 72, 0, 8, 70, 200, 40, 56},   /* 3.13 */
};

struct string {
    const char *data;
    size_t length, width;
};

static const struct layout *layout(void) { return &layouts[(Py_Version >> 16) - FIRST_VERSION]; }

static const char *field(const char *object, int offset) { return *(const char *const *)(object + offset); }

static const char *code_of(const char *frame) { return field(frame, layout()->frame_code); }

static const char *first_with_code(const char *frame) {
    while (frame && (frame[layout()->frame_owner] == OWNED_BY_C_STACK || field(code_of(frame), OBJECT_TYPE) != PyCode_Type))
        frame = field(frame, layout()->frame_previous);
    return frame;
}

static const char *caller_of(const char *frame) { return first_with_code(field(frame, layout()->frame_previous)); }

static const char *current_frame(void) {
    if (!&Py_Version || (Py_Version >> 16) - FIRST_VERSION >= COUNT(layouts)) return NULL;
    if (_Py_DecRefShared || _Py_ForgetReference || !Py_IsInitialized()) return NULL;
    const char *holder = PyGILState_GetThisThreadState();
    if (holder && layout()->thread_c_frame) holder = field(holder, layout()->thread_c_frame);
    return holder ? first_with_code(field(holder, layout()->current_frame)) : NULL;
}

static struct string string_of(const char *frame, int offset) {
    const char *object = field(code_of(frame), offset);
    unsigned bits = *(const unsigned *)(object + STRING_STATE);
    bool is_compact = bits >> 5 & 1, is_ascii = bits >> 6 & 1;
    if (!is_compact) return (struct string){"???", 3, 1};
    return (struct string){object + (is_ascii ? layout()->ascii_data : layout()->other_data),
                           *(const size_t *)(object + STRING_LENGTH), bits >> 2 & 7};
}

static int line_of(const char *frame) {
    const char *code = code_of(frame);
    int line = PyCode_Addr2Line(code, field(frame, FRAME_INSTRUCTION) - (code + layout()->code_instructions));
    return line > 0 ? line : 0;
}

static uint32_t character(struct string string, size_t index) {
    if (string.width == 1) return ((const uint8_t *)string.data)[index];
    return string.width == 2 ? ((const uint16_t *)string.data)[index] : ((const uint32_t *)string.data)[index];
}

bool python_is_running(void) { return current_frame() != NULL; }

bool python_is_exiting(void) { return Py_IsInitialized && !Py_IsInitialized() && PyGILState_GetThisThreadState(); }

static struct extent interpreter;

__attribute__((constructor)) static void find_interpreter(void) {
    if (PyCode_Addr2Line) interpreter = extent_around((word)PyCode_Addr2Line);
}

bool is_in_python(word address) { return address >= interpreter.start && address < interpreter.end; }

/* By content, since a code object's address is reused once it is freed. */
uint64_t python_hash(uint64_t hash) {
    const char *frame = current_frame();
    for (size_t depth = 0; frame && depth < num_callers; depth++, frame = caller_of(frame)) {
        struct string name = string_of(frame, CODE_NAME), file = string_of(frame, CODE_FILE);
        hash = mix_bytes(mix(hash, line_of(frame)), name.data, name.length * name.width);
        hash = mix_bytes(hash, file.data, file.length * file.width);
    }
    return hash;
}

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
    const char *frame = current_frame();
    for (size_t depth = 0; frame && depth < num_callers; depth++, frame = caller_of(frame)) {
        put(text, depth ? ",[" : "[");
        put_python_string(text, string_of(frame, CODE_NAME));
        put_python_string(text, string_of(frame, CODE_FILE));
        put_number(text, line_of(frame));
        put(text, "]");
    }
}
