/* What the calls of mpi_table.c do to MPI's handles and requests. That file explains the letters of a signature. */
#include "interfaces/interfaces.h"

#define HANDLE_KIND(identifier, noun) INTERFACE(identifier) = {"MPI", noun, .is_handle = true};
HANDLE_KIND(mpi_communicator, "communicator")
HANDLE_KIND(mpi_group, "group")
HANDLE_KIND(mpi_datatype, "datatype")
HANDLE_KIND(mpi_operation, "operation")
HANDLE_KIND(mpi_info, "info object")
HANDLE_KIND(mpi_error_handler, "error handler")
HANDLE_KIND(mpi_file, "file")
HANDLE_KIND(mpi_message, "message")
HANDLE_KIND(mpi_request, "request")

static const struct interface *const kinds[128] = {
    ['C'] = &mpi_communicator, ['G'] = &mpi_group, ['T'] = &mpi_datatype, ['O'] = &mpi_operation, ['I'] = &mpi_info,
    ['E'] = &mpi_error_handler, ['F'] = &mpi_file, ['M'] = &mpi_message, ['Q'] = &mpi_request, ['P'] = &mpi_request};

/* The standard allows these before MPI starts and after it ends. */
static bool is_always_available(const struct interface *kind) { return kind == &mpi_info || kind == &mpi_error_handler; }

/* How a family of libraries writes its handles and constants. Each is known by a symbol that only it has. */
static const struct dialect {
    const char *symbol;
    int no_process;
    word in_place;
    bool has_integers, has_static_constants;
} dialects[] = {
    {"ompi_mpi_comm_null", -2, 1, .has_static_constants = true},
    {"MPIR_Dup_fn", -1, -1, .has_integers = true},
    {"PMPI_Abi_get_version", -3, 1},
};
#define STANDARD_ABI (&dialects[2])

/* Where one library's calls to one function go. */
struct mpi_binding {
    struct extent callers;
    uint64_t unloads;
    struct mpi_binding *next;
    /* These spare each call a search of the signature. A position counts from 1, and 0 means none. */
    uint8_t position_of[128], first_made, buffers[2];
    struct {
        void *target;
        const struct dialect *dialect; /* This is NULL for a library that we do not know. */
        int (*true_extent)(word type, intptr_t *lowest, intptr_t *extent);
        int (*rank)(word communicator, int *rank), (*is_inter)(word communicator, int *flag);
        int (*envelope)(word type, int *, int *, int *types, int *combiner);
        int (*large_envelope)(word type, int64_t *, int64_t *, int64_t *, int64_t *types, int *combiner);
    } to;
};

struct mpi_call {
    struct call call;
    const char *signature;
    const struct mpi_binding *binding;
    const struct dialect *dialect;
};
#define MPI_CALL(call) CONTAINER_OF(call, struct mpi_call, call)

static const struct dialect *dialect_of(const void *library) {
    const struct link_map *object = object_at(library);
    if (object && strstr(object->l_name, "libmpi_abi")) return STANDARD_ABI;
    for (const struct dialect *dialect = dialects; dialect < dialects + COUNT(dialects); dialect++)
        if (definition_beside(library, dialect->symbol)) return dialect;
    return NULL;
}

static void index_signature(struct mpi_binding *binding, const char *signature) {
    for (size_t position = strlen(signature); position; position--) {
        int letter = signature[position - 1];
        binding->position_of[letter] = position;
        if (kinds[letter] || letter == 'A') binding->first_made = position;
        if (letter != 'b' && letter != 'B') continue;
        binding->buffers[1] = binding->buffers[0];
        binding->buffers[0] = position;
    }
}

/* The target may be a profiling layer's, so the library is found by a name that only MPI itself defines. */
static OUT_OF_LINE const struct mpi_binding *bind_caller(struct watched_call *row, const void *caller, struct mpi_binding *found) {
    int error = errno;
    *found = (struct mpi_binding){.unloads = unload_count, .to.target = target_for(row->name, caller)};
    index_signature(found, row->signature);
    const void *library = found->to.target && is_watching() ? target_for("PMPI_Comm_dup", caller) : NULL;
    found->to.true_extent = definition_beside(library, "PMPI_Type_get_true_extent");
    found->to.rank = definition_beside(library, "PMPI_Comm_rank");
    found->to.is_inter = definition_beside(library, "PMPI_Comm_test_inter");
    found->to.envelope = definition_beside(library, "PMPI_Type_get_envelope");
    found->to.large_envelope = definition_beside(library, "PMPI_Type_get_envelope_c");
    if (found->to.true_extent && found->to.rank && found->to.is_inter && found->to.envelope) found->to.dialect = dialect_of(library);
    found->callers = extent_around((word)caller);
    if (found->callers.start == found->callers.end) /* The caller is generated code. */
        found->callers = (struct extent){page_floor((word)caller), page_floor((word)caller) + page_bytes};
    if (found->to.target && is_watching()) {
        lock();
        struct mpi_binding *known = row->bindings;
        while (known && (memcmp(&known->callers, &found->callers, sizeof known->callers) || memcmp(&known->to, &found->to, sizeof known->to)))
            known = known->next;
        if (known) {
            STORE(known->unloads, found->unloads);
        } else if ((known = allocate(sizeof *known))) {
            found->next = row->bindings;
            *known = *found;
            __atomic_store_n(&row->bindings, known, __ATOMIC_RELEASE);
        }
        unlock();
    }
    errno = error;
    return found;
}

OUT_OF_LINE HOT_PATH word call_mpi(word given[MAX_ARGUMENTS], struct watched_call *row, void *caller, const word *frame) {
    struct mpi_binding fresh;
    const struct mpi_binding *binding = __atomic_load_n(&row->bindings, __ATOMIC_ACQUIRE);
    while (binding && ((word)caller < binding->callers.start || (word)caller >= binding->callers.end || LOAD(binding->unloads) != unload_count))
        binding = binding->next;
    if (!LIKELY(binding) && !(binding = bind_caller(row, caller, &fresh))->to.target) return errno = ENOSYS, -1; /* Only a weak reference gets here. */
    struct mpi_call mpi = {{row->name, &mpi_request, binding->to.target, caller, given, frame + 1}, row->signature, binding, binding->to.dialect};
    return run_call(&mpi.call, mpi.dialect ? row->handle : forward);
}

/* Returns the argument that has this letter, or NULL. */
static const word *argument(const struct mpi_call *mpi, char letter) {
    size_t position = mpi->binding->position_of[(int)letter];
    return position ? &mpi->call.arguments[position - 1] : NULL;
}

static size_t handle_bytes(const struct mpi_call *mpi) {
    return mpi->dialect->has_integers && mpi->call.interface != &mpi_file ? sizeof(uint32_t) : sizeof(word);
}

static word handle_at(const struct mpi_call *mpi, word place) {
    return handle_bytes(mpi) == sizeof(word) ? *(const word *)place : *(const uint32_t *)place;
}

/* Null handles are among these. MPICH says so in a handle's top two bits, except for its five pair types. */
static bool is_predefined(const struct mpi_call *mpi, word handle) {
    enum { ABI_CONSTANTS = 4096, MPICH_BUILT_IN = 1, MPICH_PAIRS = 5 };
    if (handle_bytes(mpi) != sizeof(word)) return handle >> 30 <= MPICH_BUILT_IN || handle - 0x8C000000 < MPICH_PAIRS;
    return handle < ABI_CONSTANTS || (mpi->dialect->has_static_constants && object_at((void *)handle));
}

static bool is_root(const struct mpi_call *mpi, int root) {
    word communicator = *argument(mpi, 'c');
    int rank, is_inter;
    return !mpi->binding->to.is_inter(communicator, &is_inter) && !is_inter && !mpi->binding->to.rank(communicator, &rank) && rank == root;
}

/* Returns the first byte that the operation touches in a buffer, or 0 unless it surely touches one. Arguments that the
 * standard lets a process leave out are not read. The low half of a count serves for both of its widths. */
static word first_byte(const struct mpi_call *mpi, size_t buffer) {
    const word *given = mpi->call.arguments, *root = argument(mpi, 'r');
    const char *letters = mpi->signature;
    if (given[buffer] == mpi->dialect->in_place) return 0;
    if (root && ((int)*root < 0 || (letters[buffer] == 'B' && !is_root(mpi, *root)))) return 0;
    size_t at = buffer + 1;
    for (; letters[at] != 't' && letters[at] != 'w'; at++)
        if (letters[at] == 'n' ? !(int)given[at] : letters[at] == 'N' ? !*(const int *)given[at] : letters[at] == 'd' && *(const int *)given[at])
            return 0;
    if (letters[at + 1] == 'p' && (int)given[at + 1] == mpi->dialect->no_process) return 0;
    word type = letters[at] == 't' ? given[at] : handle_at(mpi, given[at]);
    intptr_t lowest, extent;
    return !mpi->binding->to.true_extent(type, &lowest, &extent) && extent > 0 ? given[buffer] + lowest : 0;
}

static void note_request(struct mpi_call *mpi, word place, bool is_persistent, bool has_buffers) {
    const uint8_t *at = mpi->binding->buffers;
    struct buffers buffers = {{has_buffers && at[0] ? first_byte(mpi, at[0] - 1) : 0, has_buffers && at[1] ? first_byte(mpi, at[1] - 1) : 0},
                              argument(mpi, 'W')};
    if (is_first_request(&mpi->call)) expect_buffers();
    make_request(&mpi->call, handle_at(mpi, place), place, buffers, is_persistent);
}

static OUT_OF_LINE void note_handle(struct mpi_call *mpi, word place, uint64_t since) {
    word handle = handle_at(mpi, place);
    if (!is_predefined(mpi, handle)) make_handle(&mpi->call, handle, place, since, false);
}

static OUT_OF_LINE void note_contents(struct mpi_call *mpi, word array, uint64_t since) {
    const __auto_type to = &mpi->binding->to;
    word type = mpi->call.arguments[0];
    int64_t count = 0, other;
    int small_count = 0, small;
    if (to->large_envelope ? to->large_envelope(type, &other, &other, &other, &count, &small) : to->envelope(type, &small, &small, &small_count, &small))
        return;
    mpi->call.interface = &mpi_datatype;
    for (int64_t index = 0; index < count + small_count; index++) note_handle(mpi, array + index * handle_bytes(mpi), since);
}

/* A profiling layer passes the call on, so one free may come here twice. */
static bool begin_free(struct mpi_call *mpi, word place) {
    struct call *call = &mpi->call;
    call->freed = place ? handle_at(mpi, place) : 0;
    call->is_late = call->is_counted && LOAD(mpi_has_ended);
    return call->freed && !(is_repeat(call) && call->outer->freed == call->freed);
}

/* Frees a handle around the real call. What a failed call leaves of it is unknown, so it is no longer counted. */
static OUT_OF_LINE word free_and_forward(struct mpi_call *mpi, word place) {
    struct call *call = &mpi->call;
    if (!begin_free(mpi, place) || is_predefined(mpi, call->freed)) return call->freed = 0, forward(call);
    uint32_t event = free_handle(call, call->freed, place);
    word result = forward(call);
    if ((int)result) make_handle(&(struct call){.interface = call->interface}, call->freed, place, UINT64_MAX, false);
    if (event && !(int)result && is_always_available(call->interface)) {
        lock();
        ledger_retract(event);
        unlock();
    }
    return result;
}

HOT_PATH word mpi_makes(struct call *call) {
    struct mpi_call *mpi = MPI_CALL(call);
    const word *message = argument(mpi, 'm'), *flag = argument(mpi, 'f');
    uint64_t since = current_serial();
    if (message) call->interface = &mpi_message;
    word result = message ? free_and_forward(mpi, *message) : forward(call);
    if ((int)result || (flag && !*(const int *)*flag)) return result;
    if (!mpi->binding->first_made) return result;
    for (size_t at = mpi->binding->first_made - 1; mpi->signature[at]; at++) {
        int letter = mpi->signature[at];
        word place = call->arguments[at];
        if (letter == 'A') note_contents(mpi, place, since);
        if (!kinds[letter] || !place) continue;
        call->interface = kinds[letter];
        if (LOAD(mpi_has_ended) && !is_always_available(call->interface)) STORE(mpi_has_ended, false); /* It has started again. */
        if (letter != 'Q') note_handle(mpi, place, since);
        if (letter == 'Q' || letter == 'P') note_request(mpi, place, letter == 'P', !message || call->freed);
    }
    return result;
}

word mpi_lends(struct call *call) {
    word result = forward(call), place = *argument(MPI_CALL(call), 'T');
    call->interface = &mpi_datatype;
    call->is_counted = false;
    if (!(int)result) make_handle(call, handle_at(MPI_CALL(call), place), place, UINT64_MAX, true);
    return result;
}

word mpi_returns_error_handler(struct call *call) {
    word result = forward(call);
    call->interface = &mpi_error_handler;
    if (result) make_handle(call, result, 0, UINT64_MAX, false);
    return result;
}

word mpi_frees(struct call *call) {
    struct mpi_call *mpi = MPI_CALL(call);
    word place = call->arguments[0];
    call->interface = kinds[(int)*mpi->signature];
    if (call->interface != &mpi_request) return free_and_forward(mpi, place);
    if (!begin_free(mpi, place)) return forward(call);
    enum request_state was = free_request(call->freed, place);
    if (was == PERSISTENT_REQUEST || was == UNKNOWN_REQUEST) return free_and_forward(mpi, place);
    if ((was == ENDED_REQUEST || call->is_late) && !call->is_excused && !is_predefined(mpi, call->freed))
        record_misused_request(was == ENDED_REQUEST ? EVENT_RELEASED_AGAIN : EVENT_RELEASED_LATE, call, call->freed);
    return forward(call);
}

static size_t request_count(const struct mpi_call *mpi) {
    int count = *mpi->signature == 'n' ? (int)mpi->call.arguments[0] : 1;
    return count > 0 && *argument(mpi, 'q') ? count : 0;
}

HOT_PATH word mpi_starts(struct call *call) {
    struct mpi_call *mpi = MPI_CALL(call);
    word result = forward(call), place = *argument(mpi, 'q');
    for (size_t left = (int)result ? 0 : request_count(mpi); left; left--, place += handle_bytes(mpi))
        start_request(call, handle_at(mpi, place), place);
    return result;
}

/* The call nulls the handles that it completes, so they are copied first. A persistent request keeps its handle, and
 * only the other results tell. After an error those mean nothing, and any such request may be done. */
HOT_PATH word mpi_completes(struct call *call) {
    struct mpi_call *mpi = MPI_CALL(call);
    size_t count = request_count(mpi), width = handle_bytes(mpi);
    word array = *argument(mpi, 'q'), few[64], *before = count <= COUNT(few) ? few : malloc(count * sizeof *before);
    if (!before) return lock(), ledger_fail(ENOMEM), unlock(), forward(call);
    for (size_t index = 0; index < count; index++) before[index] = handle_at(mpi, array + index * width);
    uint64_t serial = current_serial();
    const word *flag = argument(mpi, 'f'), *done = argument(mpi, 'o');
    word result = forward(call);
    bool has_failed = (int)result;
    const word *indices = has_failed ? NULL : argument(mpi, 'i');
    int left = has_failed ? count : flag && !*(const int *)*flag ? 0 : !indices ? count : done ? *(const int *)*done : 1;
    while (left-- > 0) { /* The newest first, which is the order in which they are found. */
        size_t index = indices ? ((const int *)*indices)[left] : left;
        word place = array + index * width;
        if (index < count) complete_request(before[index], place, serial, has_failed && handle_at(mpi, place) == before[index]);
    }
    if (before != few) free(before);
    return result;
}

/* Once the program has heard that an operation is done, its buffer may go before the request is completed. */
word mpi_inspects(struct call *call) {
    struct mpi_call *mpi = MPI_CALL(call);
    word result = forward(call);
    const word *flag = argument(mpi, 'f'), *one = argument(mpi, 'h');
    if (flag && !(int)result && !*(const int *)*flag) return result;
    if (one) doubt_request(handle_at(mpi, (word)one));
    for (size_t index = one ? 0 : request_count(mpi); index--;) doubt_request(handle_at(mpi, *argument(mpi, 'q') + index * handle_bytes(mpi)));
    return result;
}

/* A flush or an unlock ends one-sided operations too, although their requests must still be completed. */
word mpi_flushes(struct call *call) {
    doubt_one_sided_requests();
    return forward(call);
}
