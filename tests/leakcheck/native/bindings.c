/* Prints what two references are bound to: a weak one to an absent library, and one to an old version. */
#include <stdio.h>

#ifdef LIBRARY
int old_dereg(void *region) { return 10; }
int new_dereg(void *region) { return 11; }
__asm__(".symver old_dereg, ibv_dereg_mr@IBVERBS_1.0\n.symver new_dereg, ibv_dereg_mr@@IBVERBS_1.1");
#else
int MPI_Finalize(void) __attribute__((weak)), ibv_dereg_mr(void *region);
__asm__(".symver ibv_dereg_mr, ibv_dereg_mr@" VERSION);
int main(void) { printf("%d %d\n", MPI_Finalize != NULL, ibv_dereg_mr(NULL)); }
#endif
