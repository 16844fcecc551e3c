/* The libraries that are watched, a file each. calls.h says how to add one. */
#pragma once

#include "calls/calls.h"

/* mpi.c and mpi_handles.c */
extern bool mpi_has_ended;
handler mpi_makes, mpi_lends, mpi_returns_error_handler, mpi_frees, mpi_starts, mpi_completes, mpi_inspects, mpi_flushes;
word call_mpi(word given[MAX_ARGUMENTS], struct watched_call *row, void *caller, const word *frame);

/* uring.c */
void before_close(const char *name, void *target, int descriptor);
