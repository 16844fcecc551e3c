/* The run's board, which board.py describes. It is mapped when a program starts, so it can still be written after the
 * process has changed its user or its root folder. Nothing here takes a lock. */
#include "process/process.h"

static char *board;

bool open_board(void) {
    char path[PATH_MAX];
    stpcpy(stpcpy(path, run_folder), "/" BOARD_NAME);
    long file = kernel(SYS_openat, (long)AT_FDCWD, path, (long)(O_RDWR | O_CLOEXEC));
    if (file < 0) return false;
    bool is_whole = kernel(SYS_lseek, file, 0L, (long)SEEK_END) == BOARD_BYTES;
    long address = is_whole ? kernel(SYS_mmap, 0L, (long)BOARD_BYTES, (long)(PROT_READ | PROT_WRITE), (long)MAP_SHARED, file, 0L) : -1;
    kernel(SYS_close, file);
    if (address == -1) return false;
    board = (char *)address;
    STORE(board[BOARD_WATCHED], 1);
    return true;
}

void post_note(char letter, const char *path) {
    if (!board) return;
    size_t size = strlen(path) + 2;
    char note[size];
    strcpy(note + 1, path);
    *note = letter;
    if (memmem(board + BOARD_NOTES, BOARD_BYTES - BOARD_NOTES, note, size)) return;
    uint64_t start = __atomic_fetch_add((uint64_t *)(board + BOARD_USED), size, __ATOMIC_RELAXED);
    if (start < BOARD_BYTES && BOARD_NOTES + start + size <= BOARD_BYTES) memcpy(board + BOARD_NOTES + start, note, size);
}

void post_counted_exit(void) {
    size_t bit = (size_t)own_pid() % (8 * (BOARD_NOTES - BOARD_EXITS));
    if (board) __atomic_fetch_or(&board[BOARD_EXITS + bit / 8], 1 << bit % 8, __ATOMIC_RELAXED);
}
