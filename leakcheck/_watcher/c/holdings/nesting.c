/* The watched calls that a thread is in. What an inner one acquires is not counted again. */
#include "holdings/holdings.h"

static PER_THREAD struct call *innermost;
static PER_THREAD int role;

/* The calling thread's marker, which a library with a table of its own sets around its calls. See roles.py. */
EXPORT int *leakcheck_watcher_role(void) { return &role; }

static word checksum_of(const struct call *call) { return (word)call * 0x9E3779B97F4A7C15u; }

/* An error handler may have left the last call by longjmp or an exception. Then its frame is below us, or has
 * been written over. */
static bool is_live(const struct call *call, const void *here) {
    return call && (word)call > (word)here && call->checksum == checksum_of(call);
}

bool is_inside_a_call(void) { return is_live(innermost, __builtin_frame_address(0)); }

void enter(struct call *call) {
    call->error = errno;
    call->outer = is_live(innermost, call) ? innermost : NULL;
    call->is_counted = !call->outer && role != ROLE_REGISTERS;
    call->is_excused = call->outer || role != ROLE_PROGRAM;
    call->checksum = checksum_of(call);
    innermost = call;
}

void leave(struct call *call) {
    innermost = call->outer;
    errno = call->error;
}
