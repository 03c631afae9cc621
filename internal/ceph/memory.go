package ceph

/*
#include <malloc.h>

// Glibc would give each thread that calls librados a heap of its own and keep them all, and would
// give back each large buffer at once, to fault it in again for the next request.
__attribute__((constructor)) static void tune_heap(void) {
	mallopt(M_ARENA_MAX, 1);
	mallopt(M_MMAP_THRESHOLD, 8 << 20);
	mallopt(M_TRIM_THRESHOLD, 32 << 20);
}
*/
import "C"

import "runtime/debug"

// ReturnMemory gives back to the system what Go and librados have freed. It is for when a burst of work has ended.
func ReturnMemory() {
	debug.FreeOSMemory()
	C.malloc_trim(0)
}
