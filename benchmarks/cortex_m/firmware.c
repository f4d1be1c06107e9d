/* Classifies each frame in frames.h on a bare Cortex-M4, and prints through the debugger (semihosting). */
#include "frames.h"
#include "model.h"

extern uint32_t stack_top[];

enum { WRITE_TEXT = 0x04, EXIT = 0x18, FINISHED = 0x20026, FAILED = 0x20023 };

static void host(uint32_t request, const void *argument)
{
    register uint32_t r0 __asm__("r0") = request;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void fault(void)
{
    host(EXIT, (void *)FAILED);
}

void reset(void)
{
    const uint8_t *frame = frames;
    size_t i;
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: switch the FPU on */
    __asm__ volatile("dsb\n isb");
    for (i = 0; i < sizeof lengths / sizeof *lengths; frame += lengths[i++]) {
        const int found = model_predict_packet(frame, lengths[i], NULL);
        host(WRITE_TEXT, found < 0 ? "-" : model_class_names[found]);
        host(WRITE_TEXT, "\n");
    }
    host(EXIT, (void *)FINISHED);
}

/* Nothing has static data, so there is none to copy or clear before `reset`. */
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
