/* The porting layer: all that the firmware asks of a board. */
#ifndef REGRESSION_PORT_H
#define REGRESSION_PORT_H

#include <stddef.h>
#include <stdint.h>

/* Sets up clocks and the UART (8 data bits, no parity, no flow control), and any external memory that holds a
 * part of the image. Called once. */
void regression_port_init(void);

/* Waits for at least one byte, stores at most `capacity`, and returns how many. Clear any overrun here: the host
 * may ping while the model runs, and some UARTs receive nothing more until then. */
size_t regression_port_read(uint8_t *data, size_t capacity);

/* Sends the bytes, or queues a copy that goes out by itself. */
void regression_port_write(const uint8_t *data, size_t bytes);

/* Optional: returns when all that was written has left. It is called in a fault's handler, before the restart.
 * The default writes 256 bytes of padding, which pushes the report out of any smaller queue. */
void regression_port_flush(void);

/* Optional: the cycle counter. `stop` returns the cycles since `start`, or REGRESSION_NO_COUNT if it cannot tell.
 * The pair is called once per layer. The default is in startup.c. */
void regression_port_counter_start(void);
uint64_t regression_port_counter_stop(void);
#define REGRESSION_NO_COUNT UINT64_MAX

/* Optional, on a Cortex-M: handlers by interrupt number, as in `REGRESSION_INTERRUPTS = {[37] = on_uart};`. */
#define REGRESSION_INTERRUPTS \
  __attribute__((section(".interrupts"), used)) void (*const regression_interrupts[])(void)

#endif
