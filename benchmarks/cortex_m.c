/* Runs an export's self-test on one of QEMU's Cortex-M boards, and measures the stack. */
#include <stdio.h>

#define STACK_WORDS 4096
#define UNUSED 0xC5C5C5C5u

/* printf needs more stack than deploy.c, so the measured run does not print. */
static int is_quiet;
#define QUANTKIT_PRINT(...) (is_quiet ? 0 : printf(__VA_ARGS__))
#define QUANTKIT_NO_MAIN
#include "self_test.c"

extern void _start(void);
extern char __stack;

static void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* This turns the FPU on. */
    __asm volatile("dsb; isb");
    _start();
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {&__stack, reset};

__attribute__((noipa)) static int test(void) {
    QUANTKIT_GOLDEN_BUFFERS;
    return quantkit_self_test(inputs, outputs, NULL, NULL);
}

int main(void) {
    volatile uint32_t *top;
    int used = STACK_WORDS;
    __asm volatile("mov %0, sp" : "=r"(top));
    for (int i = 1; i <= STACK_WORDS; i++) top[-i] = UNUSED;
    is_quiet = 1;
    test();
    is_quiet = 0;
    while (top[-used] == UNUSED) used--;
    printf("stack: %d\n", 4 * used);
    return test();
}
