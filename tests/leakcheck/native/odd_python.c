/* Poses as a CPython whose structures are not those that the watcher knows, and leaks a lock. */
#include <sys/mman.h>

const unsigned long Py_Version = VERSION;
const long PyCode_Type[8] = {[4] = CODE_BYTES}, PyFrame_Type[8] = {[4] = 152};
int Py_IsInitialized(void) { return 1; }
int PyCode_Addr2Line(void) { return 1; }
void *PyGILState_GetThisThreadState(void) { return (void *)8; } /* Reading any frame would crash. */
#ifdef FREE_THREADED
void _Py_DecRefShared(void) {}
#endif

int main(void) {
    static char buffer[64];
    return mlock(buffer, sizeof buffer);
}
