/* For each frame in frames.h, prints its class and the ticks that it took. Under QEMU's -icount those count instructions. */
#include "frames.h"
#include "model.h"

#define SYSTICK ((volatile uint32_t *)0xE000E010)

extern uint32_t stack_top[];

enum { WRITE_TEXT = 0x04, EXIT = 0x18, FINISHED = 0x20026, FAILED = 0x20023 };
enum { CONTROL, RELOAD, VALUE, MOST_TICKS = 0xFFFFFF };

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
    size_t i, digit;
    SYSTICK[RELOAD] = MOST_TICKS;
    SYSTICK[CONTROL] = 5; /* on, with the core's clock */
    for (i = 0; i < sizeof lengths / sizeof *lengths; frame += lengths[i++]) {
        const uint32_t before = SYSTICK[VALUE];
        const int found = model_predict_packet(frame, lengths[i], NULL);
        const uint32_t ticks = (before - SYSTICK[VALUE]) & MOST_TICKS;
        char text[8];
        for (digit = 0; digit < 6; digit++) text[digit] = "0123456789abcdef"[ticks >> (20 - 4 * digit) & 15];
        text[6] = ' ';
        text[7] = 0;
        host(WRITE_TEXT, text);
        host(WRITE_TEXT, found < 0 ? "-" : model_class_names[found]);
        host(WRITE_TEXT, "\n");
    }
    host(EXIT, (void *)FINISHED);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
