/* A pool's registration cache, for C, Cython and Numba callers. `pool.c_api` is the address of an mpool_cache.
 *
 * The table lives as long as the process, and every function gives -ENODEV once its pool is gone. Any thread
 * may call them. Structs grow at the end only, and struct_size says how far. Errors are negative errnos.
 */
#ifndef MPOOL_H
#define MPOOL_H

#include <stddef.h>
#include <stdint.h>

#include "btl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A hit needs no GIL. Nor does an ordinary miss on a native transport; any other miss takes it.
 *
 * With either flag below, neither acquire nor the ticket's release ever takes the GIL, and the release leaves any
 * deregister for later. With MPOOL_HIT_ONLY every miss gives -EWOULDBLOCK, so the transport is never called.
 * With MPOOL_NO_GIL only a miss that needs Python does. */
enum { MPOOL_HIT_ONLY = 1 << 16, MPOOL_NO_GIL = 1 << 17 };

typedef struct { void *base; size_t nbytes; btl_key key; } mpool_region;

typedef struct {
    size_t struct_size;
    void  *cache;
    /* flags: BTL_* access bits and MPOOL_*. Returns a ticket >= 0, and fills *region unless it is NULL.
     * -E2BIG: the range would be several segments. -ENOTSUP: the transport's keys are neither integers (which
     * are put in all three fields) nor btl.Key. -EINVAL: an empty or overflowing range, or an unknown flag.
     * -ENOSPC: held regions fill a limit of the pool's. Any other errno is the transport's, such as -ENOMEM. */
    int64_t (*acquire)(void *cache, void *address, size_t nbytes, uint32_t flags, mpool_region *region);
    /* A ticket carries a generation, so a second release gives -EINVAL and changes nothing. */
    int (*release)(void *cache, int64_t ticket);
    /* No region that touches the range is hit again. It never takes the GIL; deregistration follows later. */
    int (*invalidate)(void *cache, void *address, size_t nbytes);
} mpool_cache;

#ifdef __cplusplus
}
#endif
#endif
