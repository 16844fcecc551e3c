/* Prints what an interpreter's own headers say, under the names of the watcher's `struct python_layout`. */
#define Py_BUILD_CORE
#include <Python.h>
#include <stddef.h>

#include "internal/pycore_frame.h"
#if PY_MINOR_VERSION >= 14
#include "internal/pycore_interpframe.h"
#include "internal/pycore_stackref.h"
#endif

#define SHOW(name, value) printf("%s %ld\n", #name, (long)(value))

/* The position of the lowest bit of one of a string's bit fields. */
#define SHOW_BIT(name, field)                          \
    do {                                               \
        PyASCIIObject string = {.state.field = 1};     \
        unsigned bits;                                 \
        memcpy(&bits, &string.state, sizeof bits);     \
        SHOW(name, __builtin_ctz(bits));               \
    } while (0)

int main(void) {
    SHOW(minor_version, PY_MINOR_VERSION);
#if PY_MINOR_VERSION < 13
    SHOW(thread_c_frame, offsetof(PyThreadState, cframe));
    SHOW(current_frame, offsetof(_PyCFrame, current_frame));
    SHOW(frame_code, offsetof(_PyInterpreterFrame, f_code));
    SHOW(FRAME_INSTRUCTION, offsetof(_PyInterpreterFrame, prev_instr));
#else
    SHOW(thread_c_frame, 0);
    SHOW(current_frame, offsetof(PyThreadState, current_frame));
    SHOW(frame_code, offsetof(_PyInterpreterFrame, f_executable));
    SHOW(FRAME_INSTRUCTION, offsetof(_PyInterpreterFrame, instr_ptr));
#endif
    SHOW(frame_previous, offsetof(_PyInterpreterFrame, previous));
    SHOW(frame_owner, offsetof(_PyInterpreterFrame, owner));
    SHOW(frame_object_bytes, offsetof(PyFrameObject, _f_frame_data) + offsetof(_PyInterpreterFrame, localsplus));
    SHOW(code_instructions, offsetof(PyCodeObject, co_code_adaptive));
    SHOW(ascii_data, sizeof(PyASCIIObject));
    SHOW(other_data, sizeof(PyCompactUnicodeObject));

    SHOW(OBJECT_TYPE, offsetof(PyObject, ob_type));
    SHOW(TYPE_BASIC_SIZE, offsetof(PyTypeObject, tp_basicsize));
    SHOW(STRING_LENGTH, offsetof(PyASCIIObject, length));
    SHOW(STRING_STATE, offsetof(PyASCIIObject, state));
    SHOW(CODE_FILE, offsetof(PyCodeObject, co_filename));
    SHOW(CODE_NAME, offsetof(PyCodeObject, co_qualname));
    SHOW(LAST_PYTHON_OWNER, FRAME_OWNED_BY_FRAME_OBJECT);
    SHOW_BIT(WIDTH_SHIFT, kind);
    SHOW_BIT(COMPACT_SHIFT, compact);
    SHOW_BIT(ASCII_SHIFT, ascii);
#if PY_MINOR_VERSION >= 14
    SHOW(REFERENCE_TAGS, Py_TAG_BITS);
#endif
}
