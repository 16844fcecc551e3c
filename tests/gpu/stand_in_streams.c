/* The stand-in driver's streams, events and graph captures.
 *
 * Its GPUs are as slow as the rules allow: a queued copy runs only when somebody waits for it, or when a test says so.
 * With -DBEFORE_12_5 it lacks cuCtxRecordEvent, as older drivers do. */
#define cuMemHostRegister_v2 register_at_once
#define cuMemHostUnregister unregister_at_once
#include "stand_in_driver.c"
#undef cuMemHostRegister_v2
#undef cuMemHostUnregister

enum { MOST_COPIES = 1 << 17, MOST_STREAMS = 64 };
struct CUstream_st {
    CUcontext context;
    int is_blocking;
    CUstreamCaptureStatus capture;
};
struct CUevent_st {
    CUcontext context;
    CUstream stream; /* NULL for all of the context's. */
    long position;   /* It is complete once the copies before this one are. */
};
static struct copy {
    CUstream stream; /* NULL once it has run. */
    void *to;
    const void *from;
    size_t nbytes, host;
} copies[MOST_COPIES];
static long oldest, newest;
static struct CUstream_st streams[MOST_STREAMS];
static int streams_used = GPUS; /* The first ones are the contexts' legacy streams. */

/* What the tests read and set. While the GPUs are stalled, a wait for work that is queued does not return. */
long stand_in_is_stalled, stand_in_waits, stand_in_fences, stand_in_unpinned_in_use, stand_in_live_events, stand_in_has_no_events;

static CUcontext current(void) { return contexts[depth - 1]; }

static CUstream resolved(CUstream stream) {
    if (stream && stream != CU_STREAM_LEGACY) return stream;
    CUstream legacy = &streams[(long *)current() - stand_in_retained];
    return legacy->context = current(), legacy;
}

static struct copy *next_before(CUevent event, long *position) {
    while (oldest < newest && !copies[oldest].stream) oldest++;
    for (*position = *position > oldest ? *position : oldest; *position < event->position; ++*position) {
        CUstream stream = copies[*position].stream;
        if (stream && (event->stream ? stream == event->stream : stream->context == event->context)) return &copies[*position];
    }
    return NULL;
}

static void run(struct copy *copy) {
    if (touching(copy->host, copy->nbytes, REGISTERED, HOST_ALLOCATED)) memcpy(copy->to, copy->from, copy->nbytes);
    copy->stream = NULL;
}

/* The mutex is held. */
static CUresult finish(struct CUevent_st event) {
    long position = 0;
    stand_in_waits += next_before(&event, &position) != NULL;
    for (struct copy *copy; (copy = next_before(&event, &position));) {
        if (!stand_in_is_stalled) {
            run(copy);
            continue;
        }
        pthread_mutex_unlock(&mutex);
        usleep(1000);
        pthread_mutex_lock(&mutex);
    }
    return CUDA_SUCCESS;
}

/* Lets the GPUs run this many of the oldest copies. */
void stand_in_advance(long count) {
    pthread_mutex_lock(&mutex);
    for (; oldest < newest && count > 0; oldest++)
        if (copies[oldest].stream) run(&copies[oldest]), count--;
    pthread_mutex_unlock(&mutex);
}

/* Spoils the captures in a context, or with NULL in all. Returns whether there were any. */
static int spoil(CUcontext context) {
    int found = 0;
    for (CUstream stream = streams; stream < streams + streams_used; stream++)
        if (stream->capture && (!context || stream->context == context)) found = stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return found;
}

#define UNSAFE_IN_A_CAPTURE() \
    if (!relaxed && spoil(NULL)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

CUresult cuDeviceGetCount(int *count) { return *count = GPUS, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    ENTER();
    return *flags = 0, *is_active = stand_in_retained[device] > 0, CUDA_SUCCESS;
}

CUresult cuMemHostRegister_v2(void *address, size_t nbytes, unsigned flags) {
    UNSAFE_IN_A_CAPTURE();
    return register_at_once(address, nbytes, flags);
}

CUresult cuMemHostUnregister(void *address) {
    UNSAFE_IN_A_CAPTURE();
    {
        ENTER();
        struct range *range = touching((size_t)address, 1, REGISTERED, REGISTERED);
        for (long position = oldest; range && position < newest; position++)
            stand_in_unpinned_in_use += copies[position].stream && copies[position].host - range->start < range->nbytes;
    }
    return unregister_at_once(address);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER_IN_CONTEXT();
    if (streams_used == MOST_STREAMS) abort();
    *stream = &streams[streams_used++];
    return **stream = (struct CUstream_st){current(), !(flags & CU_STREAM_NON_BLOCKING)}, CUDA_SUCCESS;
}

/* Pageable memory is copied before the call returns. */
static CUresult enqueue(void *to, const void *from, size_t nbytes, size_t host, size_t device, CUstream stream) {
    {
        ENTER_IN_CONTEXT();
        struct range *pinned = touching(host, nbytes, REGISTERED, HOST_ALLOCATED);
        if (pinned && pinned->start <= host && host + nbytes <= pinned->start + pinned->nbytes) {
            if (newest == MOST_COPIES) abort();
            if (!resolved(stream)->capture) copies[newest++] = (struct copy){resolved(stream), to, from, nbytes, host};
            return CUDA_SUCCESS;
        }
    }
    return copy(to, from, nbytes, host, device);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t nbytes, CUstream stream) {
    return enqueue((void *)to, from, nbytes, (size_t)from, to, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t nbytes, CUstream stream) {
    return enqueue(to, (void *)from, nbytes, (size_t)to, from, stream);
}

CUresult cuCtxSynchronize(void) {
    ENTER_IN_CONTEXT();
    return spoil(current()) ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : finish((struct CUevent_st){current(), NULL, newest});
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER_IN_CONTEXT();
    if (stand_in_has_no_events) return CUDA_ERROR_OUT_OF_MEMORY;
    stand_in_live_events++;
    return *event = calloc(1, sizeof **event), (*event)->context = current(), CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    ENTER();
    stand_in_live_events--;
    return free(event), CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER_IN_CONTEXT();
    if (event->context != resolved(stream)->context) return CUDA_ERROR_INVALID_HANDLE;
    return event->stream = resolved(stream), event->position = newest, CUDA_SUCCESS;
}

#ifndef BEFORE_12_5
CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    ENTER();
    if (event->context != context) return CUDA_ERROR_INVALID_HANDLE;
    if (spoil(context)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    stand_in_fences++;
    return event->stream = NULL, event->position = newest, CUDA_SUCCESS;
}
#endif

CUresult cuEventQuery(CUevent event) {
    ENTER();
    UNSAFE_IN_A_CAPTURE();
    return next_before(event, &(long){0}) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER();
    UNSAFE_IN_A_CAPTURE();
    return finish(*event);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    ENTER();
    return stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ENTER();
    int is_spoiled = stream->capture != CU_STREAM_CAPTURE_STATUS_ACTIVE;
    stream->capture = CU_STREAM_CAPTURE_STATUS_NONE;
    return *graph = NULL, is_spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

/* Asked about the legacy stream, it tells of a blocking stream's capture by an error, and spoils nothing. */
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER_IN_CONTEXT();
    for (CUstream other = streams; resolved(stream) != stream && other < streams + streams_used; other++)
        if (other->capture && other->is_blocking && other->context == current()) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    return *status = resolved(stream)->capture, CUDA_SUCCESS;
}
