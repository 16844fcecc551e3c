/* A native transport is a shared library that exports `const btl_component btl_component_v1`.
 *
 * Functions return 0 or a negative errno. -ENOMEM, -EAGAIN and -ENOSPC from `reg` mean that the device is
 * exhausted, so that deregistering other regions may help.
 *
 * Structs grow at the end only. Set `struct_size` to sizeof the struct, and read a field of a struct that
 * you were given only if its `struct_size` covers it. A zero trait means the default.
 */
#ifndef BTL_H
#define BTL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { BTL_LOCAL_WRITE = 1, BTL_REMOTE_READ = 2, BTL_REMOTE_WRITE = 4, BTL_REMOTE_ATOMIC = 8 };
enum { BTL_NO_OVERLAP = 1, BTL_SERIALIZED = 2, BTL_CONCURRENT = 4 };
/* Another flag: the device finds a region by its address. It implies BTL_NO_OVERLAP, makes 1 the default
   alignment, and means that dereg is called on whichever of the program's threads frees the memory. */
enum { BTL_BY_ADDRESS = 8 };
enum { BTL_MEMORY_HOST = 1, BTL_MEMORY_CUDA = 2 };

typedef struct { uint64_t local, remote, handle; } btl_key;

typedef struct {
    size_t   struct_size;
    void    *address;
    size_t   nbytes;
    uint32_t access;    /* BTL_LOCAL_WRITE and the like */
    uint32_t memory;    /* one BTL_MEMORY_ value */
    uint32_t memory_id; /* the CUDA device's number */
} btl_request;

typedef struct {
    size_t      struct_size;
    const char *name;
    void       *context;          /* passed to reg and dereg */
    uint32_t    active_ports;     /* 0 is no default: the device's pool is orphaned */
    uint32_t    flags;            /* default: regions may overlap; one call at a time, inside the program's own */
    uint32_t    access;           /* default: all */
    uint32_t    memory;           /* default: BTL_MEMORY_HOST */
    size_t      alignment;        /* default: the page size */
    size_t      max_region_bytes; /* default: no cap */
    size_t      max_regions;      /* default: no cap */
} btl_device;

typedef struct {
    size_t      struct_size;
    const char *name;
    /* Gives `count` pointers to devices. They, and `options`, stay valid until close. Several opens may be
       live at once, so keep what each one owns in `state`. A failed open is not followed by close. */
    int (*open)(const char *options, void **state, const btl_device *const **devices, size_t *count);
    /* A failed reg leaves nothing registered. Each successful one gets exactly one dereg.
     * A dereg that fails with EAGAIN or EINTR must leave the region registered, and is called again. */
    int (*reg)(void *context, const btl_request *request, btl_key *key);
    int (*dereg)(void *context, const btl_key *key);
    /* Join your threads here: dlclose follows. If close fails, the library stays mapped. */
    int (*close)(void *state);
} btl_component;

/* Declared here so that the definition is exported from C++, and under -fvisibility=hidden. */
__attribute__((visibility("default"))) extern const btl_component btl_component_v1;

#ifdef __cplusplus
}
#endif

#endif
