/* The libraries that are watched, a file each. calls.h says how to add one. */
#pragma once

#include "calls/calls.h"

#pragma GCC visibility push(hidden)

/* uring.c */
void before_close(const char *name, void *target, int descriptor);

#pragma GCC visibility pop
