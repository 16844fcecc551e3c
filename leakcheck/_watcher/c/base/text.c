/* Builds the journal's JSON. We may be called from inside an allocator, so this uses mappings of its own. */
#include "base/base.h"

void put_bytes(struct text *text, const void *bytes, size_t size) {
    if (text->failed || !size) return;
    if (text->size + size > text->capacity) {
        size_t capacity = 2 * (text->size + size) + 8192;
        char *grown = map_memory(capacity);
        if (!grown) {
            text->failed = true;
            return;
        }
        if (text->size) memcpy(grown, text->bytes, text->size);
        discard(text);
        text->bytes = grown;
        text->capacity = capacity;
    }
    memcpy(text->bytes + text->size, bytes, size);
    text->size += size;
}

void discard(struct text *text) {
    if (text->bytes) kernel(SYS_munmap, text->bytes, text->capacity);
}

void put(struct text *text, const char *literal) { put_bytes(text, literal, strlen(literal)); }

/* Like stpcpy, it returns the new end. */
char *write_number(char *end, uint64_t number) {
    if (number >= 10) end = write_number(end, number / 10);
    *end++ = '0' + number % 10;
    *end = 0;
    return end;
}

static void put_number(struct text *text, uint64_t number) {
    char digits[24];
    put_bytes(text, digits, write_number(digits, number) - digits);
}

void put_escape(struct text *text, uint32_t code_point) {
    if (code_point > 0xFFFF) {
        put_escape(text, 0xD800 + ((code_point - 0x10000) >> 10));
        code_point = 0xDC00 + (code_point & 0x3FF);
    }
    put(text, "\\u");
    for (int shift = 12; shift >= 0; shift -= 4) put_bytes(text, &"0123456789abcdef"[(code_point >> shift) & 15], 1);
}

/* Bytes above ASCII go as they are, and the reader decodes them as it does file names. */
static void put_string(struct text *text, const char *string) {
    put(text, "\"");
    for (const unsigned char *at = (const unsigned char *)string; *at; at++) {
        if (*at < ' ' || *at == '"' || *at == '\\')
            put_escape(text, *at);
        else
            put_bytes(text, at, 1);
    }
    put(text, "\"");
}

/* Knows printf's %u and %lu, and %s, which it puts in quotes. */
void put_json(struct text *text, const char *format, ...) {
    va_list values;
    va_start(values, format);
    for (const char *at = format; *at; at++) {
        if (*at != '%') put_bytes(text, at, 1);
        else if (*++at == 's') put_string(text, va_arg(values, const char *));
        else if (*at == 'u') put_number(text, va_arg(values, unsigned));
        else if (*++at == 'u') put_number(text, va_arg(values, uint64_t));
    }
    va_end(values);
}

/* The file's contents, if it can be read, and then a zero byte. */
void put_file(struct text *text, const char *path) {
    char buffer[1024];
    long size, file = kernel(SYS_openat, (long)AT_FDCWD, path, (long)(O_RDONLY | O_CLOEXEC));
    if (file >= 0) {
        while ((size = kernel(SYS_read, file, buffer, sizeof buffer)) > 0) put_bytes(text, buffer, size);
        kernel(SYS_close, file);
    }
    put_bytes(text, "", 1);
}
