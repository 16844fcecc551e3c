/* The way from a patched system call in libc to the kernel `on_system_call`. It is linked into the kernels' library.
 *
 * A stub, which mpool/_freshness/machine_code.py writes, calls mpool_hook_entry with the registers set for the system
 * call. If the call's number is in mpool_hook_numbers, the handler makes the call, and its result is returned as Linux
 * would return it. Otherwise nothing is changed, and the stub goes back to libc's own instruction. The compiler relies
 * on a system call to keep almost every register, so all of those are saved here. The handler is given a `SystemCall`.
 */
#define NUMBERS 512

    .file "hooks.S" /* Or the linker records the compiler's temporary file, and no two builds are alike. */
    .bss
    .balign 64
    .globl mpool_hook_numbers, mpool_hook_handler
mpool_hook_numbers: /* A byte for each number. */
numbers:
    .zero NUMBERS
mpool_hook_handler:
handler:
    .zero 8

    .text
    .balign 16
    .globl mpool_hook_entry
    .type mpool_hook_entry, %function

#if defined(__x86_64__)

/* It returns with the zero flag set if it made no call. A system call destroys rcx and r11, so those are free. */
mpool_hook_entry:
    .cfi_startproc
    endbr64
    mov %eax, %ecx
    cmp $NUMBERS, %ecx
    jae 1f
    lea numbers(%rip), %r11
    cmpb $0, (%r11, %rcx)
    jne 2f
1:  xor %ecx, %ecx
    ret
2:  push %rbp
    .cfi_def_cfa_offset 16
    .cfi_offset %rbp, -16
    mov %rsp, %rbp
    .cfi_def_cfa_register %rbp
    and $-16, %rsp
    sub $256, %rsp
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps %xmm\n, 16 * \n(%rsp)
    .endr
    .irp register, r11, r9, r8, r10, rdx, rsi, rdi, rcx
    push %\register
    .endr
    mov %rsp, %rdi
    call *handler(%rip)
    .irp register, rcx, rdi, rsi, rdx, r10, r8, r9, r11
    pop %\register
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps 16 * \n(%rsp), %xmm\n
    .endr
    leave
    .cfi_def_cfa %rsp, 8
    test %rsp, %rsp
    ret
    .cfi_endproc
    .size mpool_hook_entry, . - mpool_hook_entry

#elif defined(__aarch64__)

/* It returns with x16 zero if it made no call. The stub saves x16 and x30. The first instructions keep the flags. */
mpool_hook_entry:
    .cfi_startproc
    hint 34 /* bti c */
    lsr w16, w8, 9
    cbnz w16, 1f
    adrp x16, numbers
    add x16, x16, :lo12:numbers
    ldrb w16, [x16, w8, uxtw]
    cbnz w16, 2f
1:  mov x16, 0
    ret
2:  stp x29, x30, [sp, -16]!
    .cfi_def_cfa_offset 16
    .cfi_offset x29, -16
    .cfi_offset x30, -8
    mov x29, sp
    .cfi_def_cfa_register x29
    sub sp, sp, 16 * 32 + 8 * 28
    mrs x16, nzcv
    str x16, [sp, 64]
    .irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18
    str x\n, [sp, 64 + 8 * \n]
    .endr
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    str q\n, [sp, 8 * 28 + 16 * \n]
    .endr
    mov w8, w8
    stp x8, x0, [sp]
    stp x1, x2, [sp, 16]
    stp x3, x4, [sp, 32]
    str x5, [sp, 48]
    mov x0, sp
    adrp x16, handler
    ldr x16, [x16, :lo12:handler]
    blr x16
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    ldr q\n, [sp, 8 * 28 + 16 * \n]
    .endr
    .irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18
    ldr x\n, [sp, 64 + 8 * \n]
    .endr
    ldr x16, [sp, 64]
    msr nzcv, x16
    mov x16, 1
    mov sp, x29
    ldp x29, x30, [sp], 16
    .cfi_def_cfa sp, 0
    .cfi_restore x29
    .cfi_restore x30
    ret
    .cfi_endproc
    .size mpool_hook_entry, . - mpool_hook_entry

#else
mpool_hook_entry:
#endif
    .section .note.GNU-stack, "", %progbits
