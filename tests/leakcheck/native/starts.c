/* Clears its environment, and then starts `PROGRAM leak` in the way that its first argument names. */
#include "cases.h"
#include <fcntl.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>

int main(int argc, char **argv) {
    char *program = argv[2], *words[] = {program, "leak", NULL}, *nothing[] = {NULL}, command[4096];
    snprintf(command, sizeof command, "'%s' leak", program);
    int file = open(program, O_RDONLY);
    pid_t child;
    clearenv();
    if (IS("execv")) execv(program, words);
    if (IS("execve")) execve(program, words, NULL);
    if (IS("execvp")) execvp(program, words);
    if (IS("execvpe")) execvpe(program, words, nothing);
    if (IS("execl")) execl(program, program, "leak", NULL);
    if (IS("execlp")) execlp(program, program, "leak", NULL);
    if (IS("execle")) execle(program, program, "leak", NULL, nothing);
    if (IS("fexecve")) fexecve(file, words, nothing);
    if (IS("execveat")) syscall(SYS_execveat, file, "", words, nothing, AT_EMPTY_PATH);
    if (IS("syscall")) syscall(SYS_execve, program, words, nothing);
    if (IS("vfork") && !vfork()) _exit(execve(program, words, nothing));
    if (IS("posix_spawn")) CHECK(!posix_spawn(&child, program, NULL, NULL, words, nothing));
    if (IS("posix_spawnp")) CHECK(!posix_spawnp(&child, program, NULL, NULL, words, nothing));
    if (IS("system")) return system(command);
    if (IS("popen")) return pclose(popen(command, "r"));
    CHECK(wait(NULL) > 0);
}
