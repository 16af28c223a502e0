/* The firmware around a runtime that implements regression_runtime.h. It knows no model: the host describes one.
 *
 * The protocol, version 1, is the same over every link. A frame is SLIP (RFC 1055), with 0xC0 at both ends, around
 *
 *     kind: u8 | sequence: u32 | payload | CRC-32 of all before it, as in zlib: u32
 *
 * Numbers are little-endian, and u32 unless marked. Bytes outside a valid frame are ignored, so a boot log does no
 * harm. A reply repeats its request's sequence number.
 *
 * From the host:
 *   0x01 PING
 *   0x02 RUN       whether to send layer data: u8, one sample's inputs
 *   0x03 DESCRIBE  Its DONE ends with the agent's flags, the model's CRC-32 and the free RAM.
 *   0x04 SET_UP    the numbers of inputs and outputs, 64 tensor sizes, the model's size, the model
 *   0x05 RESET
 *   0x06 CHECK     an address, a size. Its DONE ends with the CRC-32 of that memory.
 *
 * From the board:
 *   0x81 IDENTITY  the version, the image's id: 16 bytes. It answers PING, and has sequence 0 at start-up.
 *   0x82 STARTED   Any other request arrived whole. DONE or FAILED ends its reply.
 *   0x83 LAYER     the count since the last frame: u64, the layer's position, its data if asked for
 *   0x84 DONE      the count since the last frame: u64, LAYER and COUNTERS frames sent, stack used, heap used, a RUN's outputs
 *   0x85 FAILED    a status or an index: i32, what failed: u8
 *   0x87 FAULT     CFSR or mcause, the program counter, the address, the stack pointer. The board then restarts.
 *   0x88 PRINTED   the bytes that the heap was refused, the last text that was printed
 *   0x89 COUNTERS  for each of the runtime's counters, its name: 32 bytes, its value. It precedes a RUN's DONE.
 *
 * The board ignores a damaged request. When it has had time to arrive and a quarter of a second passes with no
 * STARTED, or after a damaged or unfinished frame, the host pings. An answer means that the board is idle, so the
 * host sends the request again. A count of all ones is one that the board cannot vouch for. */
#ifdef __cplusplus
#error "The agent's files are C. Compile them with gcc, or give g++ -x c before them and -x none after."
#endif

#include "regression_agent.h"

#include "frames.h"

enum { DESCRIBE = 0x03, SET_UP, RESET, CHECK, PRINTED = 0x88, COUNTERS };
enum { HAS_RESET = 1, HOLDS_MODEL = 2, HAS_STARTED = 4, HAS_RUN = 8, CAN_CHECK = 16 };
enum { IN_INIT = 1, IN_INVOKE, NO_INPUT, NO_OUTPUT, PAST_DATA, NO_MEMORY, NO_ROOM_FOR_COUNTER };
enum { SIZES_SENT = 64, GUARD_BYTES = 32, MODEL_ALIGNMENT = 16, MOST_COUNTERS = 16, COUNTER_NAME_BYTES = 32 };

/* A build can lower these, and REGRESSION_RECEIVED_BYTES, to save RAM. */
#ifndef REGRESSION_MOST_TENSORS
#define REGRESSION_MOST_TENSORS SIZES_SENT
#endif
#ifndef REGRESSION_PRINTED_BYTES
#define REGRESSION_PRINTED_BYTES 256
#endif

#define OPTIONAL __attribute__((weak))
OPTIONAL void regression_runtime_reset(void);
OPTIONAL extern const uint8_t regression_model[];
OPTIONAL extern const uint32_t regression_model_bytes;
OPTIONAL extern uint8_t regression_guard[], regression_heap_start[], regression_heap_end[];

/* The host writes the image's hash over this text before it flashes the image. */
__attribute__((used)) const uint8_t regression_build_id[REGRESSION_BUILD_ID_BYTES] = "regression agent";

static struct { uint32_t inputs, outputs, bytes[REGRESSION_MOST_TENSORS]; } tensors;
static struct { uint32_t address, bytes; } checked;
static const uint8_t *model;
static uint32_t model_bytes, model_crc, flags, heap_bytes, most_heap_bytes, refused_bytes, sent_model_bytes;
static int32_t init_status, absent_input;
static bool counting, port_is_ready;
static char printed[REGRESSION_PRINTED_BYTES];
static uint32_t printed_count;

void regression_print(const char *text, size_t bytes) {
  while (bytes--) printed[printed_count++ % sizeof printed] = *text++;
}

/* A constructor may fail before the agent starts. */
static void prepare_port(void) {
  if (!port_is_ready) regression_port_init();
  port_is_ready = true;
}

void regression_send_printed(void) {
  prepare_port();
  open_frame(PRINTED);
  send_u32(refused_bytes);
  for (uint32_t at = printed_count > sizeof printed ? printed_count - sizeof printed : 0; at < printed_count; at++)
    send(&printed[at % sizeof printed], 1);
  close_frame();
}

/* Empty frames mean nothing to the host. */
OPTIONAL void regression_port_flush(void) {
  memset(sending, END, sizeof sending);
  regression_port_write(sending, sizeof sending);
}

void regression_report_fault(uint32_t status, uint32_t pc, uint32_t address, uint32_t sp) {
  regression_send_printed();
  send_fault(status, pc, address, sp);
  regression_port_flush();
}

void regression_layer(uint32_t position, const void *data, size_t bytes) {
  if (counting) on_layer(position, data, data ? bytes : 0);
}

typedef struct {
  char name[COUNTER_NAME_BYTES];
  uint32_t value;
} counter;

/* Those that `init` gave come first, and stay. The others last for one sample. */
static counter *counters;
static uint8_t counter_count, counters_from_init;
static bool counter_was_refused;

void regression_counter(const char *name, uint32_t value) {
  static counter table[MOST_COUNTERS]; /* Named only here, so a firmware with no counters does not link it. */
  counters = table;
  counter given = {{0}, value};
  size_t length = 0;
  for (; name && name[length] && length < COUNTER_NAME_BYTES; length++) given.name[length] = name[length];
  uint8_t at = 0;
  while (at < counter_count && memcmp(table[at].name, given.name, sizeof given.name)) at++;
  if (at == MOST_COUNTERS || length == COUNTER_NAME_BYTES) {
    counter_was_refused = true;
  } else if (at == counter_count) {
    table[counter_count++] = given;
  } else if (value > table[at].value) {
    table[at].value = value;
  }
}

static void send_counters(void) {
  if (!counter_count) return;
  open_frame(COUNTERS);
  send(counters, counter_count * sizeof *counters);
  close_frame();
  layers_sent++;
  counter_count = counters_from_init;
}

static uint32_t free_bytes(void) {
  return (uintptr_t)regression_heap_end - (uintptr_t)regression_heap_start - heap_bytes - sent_model_bytes;
}

void *regression_grow_heap(ptrdiff_t bytes) {
  if (bytes > 0 && (uint32_t)bytes > free_bytes()) {
    refused_bytes = (uint32_t)bytes;
    regression_send_printed();
    return NULL;
  }
  void *end = (void *)((uintptr_t)regression_heap_start + heap_bytes);
  heap_bytes += (uint32_t)bytes;
  if (heap_bytes > most_heap_bytes) most_heap_bytes = heap_bytes;
  return end;
}

static bool discard(uint32_t bytes) {
  for (uint8_t byte; bytes; bytes--)
    if (!receive(&byte, 1)) return false;
  return true;
}

/* A model that the image does not hold goes to the top of free RAM, and stays there once the runtime has it. */
static bool receive_model(void) {
  uint32_t bytes;
  if (!receive(&bytes, sizeof bytes)) return false;
  if (flags & (HAS_STARTED | HOLDS_MODEL)) return discard(bytes);
  model = NULL, model_bytes = sent_model_bytes = 0;
  if (!bytes) return true;
  if (free_bytes() < MODEL_ALIGNMENT || bytes > free_bytes() - MODEL_ALIGNMENT) return false;
  const uintptr_t start = ((uintptr_t)regression_heap_end - bytes) / MODEL_ALIGNMENT * MODEL_ALIGNMENT;
  model = (const uint8_t *)start, model_bytes = bytes, sent_model_bytes = (uintptr_t)regression_heap_end - start;
  return receive((void *)start, bytes);
}

static bool receive_inputs(void) {
  absent_input = -1;
  if (!(flags & HAS_STARTED) || init_status || !receive(&send_layer_data, 1)) return false;
  for (uint32_t i = 0; i < tensors.inputs; i++) {
    void *input = regression_runtime_input(i);
    if (!input && absent_input < 0) absent_input = (int32_t)i;
    if (!(input ? receive(input, tensors.bytes[i]) : discard(tensors.bytes[i]))) return false;
  }
  return true;
}

static bool receive_sizes(void) {
  return receive(&tensors, sizeof tensors) && discard(SIZES_SENT * sizeof(uint32_t) - sizeof tensors.bytes) &&
         tensors.inputs + tensors.outputs <= REGRESSION_MOST_TENSORS;
}

static bool receive_request(uint8_t kind) {
  if (kind == SET_UP) return receive_sizes() && receive_model();
  if (kind == CHECK) return receive(&checked, sizeof checked);
  return kind == RUN ? receive_inputs() : kind == DESCRIBE || kind == RESET;
}

/* The guard follows all static data, so an arena that is too small may run into it. */
static bool guard_intact(void) {
  for (int at = 0; regression_guard && at < GUARD_BYTES; at++)
    if (regression_guard[at] != GUARD) return false;
  return true;
}

static void fail(uint8_t where, int32_t number) {
  regression_send_printed();
  open_frame(FAILED);
  send(&number, sizeof number);
  send(&where, 1);
  close_frame();
}

static void open_done(uint64_t count) {
  open_frame(DONE);
  send(&count, sizeof count);
  send_u32(layers_sent);
  send_u32(regression_stack_used());
  send_u32(most_heap_bytes);
}

static uint32_t crc_of(const uint8_t *data, uint32_t bytes) {
  uint32_t state = 0xFFFFFFFF;
  while (bytes--) state = crc_with(state, *data++);
  return ~state;
}

static void describe(void) {
  if (!model_crc && flags & HOLDS_MODEL) model_crc = crc_of(model, model_bytes);
  open_done(0);
  send_u32(flags | CAN_CHECK);
  send_u32(model_crc);
  send_u32(free_bytes() + sent_model_bytes);
  close_frame();
}

static void check(void) {
  const uint32_t found = crc_of((const uint8_t *)(uintptr_t)checked.address, checked.bytes);
  open_done(0);
  send_u32(found);
  close_frame();
}

static void set_up(void) {
  if (!(flags & HAS_STARTED)) {
    flags |= HAS_STARTED;
    if (!(flags & HOLDS_MODEL)) model_crc = crc_of(model, model_bytes);
    init_status = regression_runtime_init(model, model_bytes);
    counters_from_init = counter_count;
  }
  if (init_status || !guard_intact()) {
    fail(init_status ? IN_INIT : PAST_DATA, init_status);
  } else {
    open_done(0);
    close_frame();
  }
}

static void run(void) {
  const void *outputs[REGRESSION_MOST_TENSORS];
  if (absent_input >= 0) {
    fail(NO_INPUT, absent_input);
    return;
  }
  flags |= HAS_RUN;
  printed_count = refused_bytes = 0;
  counting = true;
  regression_port_counter_start();
  const int32_t status = regression_runtime_invoke();
  const uint64_t count = regression_port_counter_stop();
  counting = false;
  /* Generated code is known to return as if all were well when malloc fails. */
  if (status || refused_bytes || !guard_intact()) {
    fail(status ? IN_INVOKE : refused_bytes ? NO_MEMORY : PAST_DATA, status);
    return;
  }
  for (uint32_t i = 0; i < tensors.outputs; i++) {
    if (!(outputs[i] = regression_runtime_output(i))) {
      fail(NO_OUTPUT, (int32_t)i);
      return;
    }
  }
  if (counter_was_refused) {
    fail(NO_ROOM_FOR_COUNTER, MOST_COUNTERS);
    return;
  }
  send_counters();
  open_done(count);
  for (uint32_t i = 0; i < tensors.outputs; i++) send(outputs[i], tensors.bytes[tensors.inputs + i]);
  close_frame();
}

static void answer(uint8_t kind) {
  open_frame(STARTED);
  close_frame();
  layers_sent = 0;
  if (kind == DESCRIBE) describe();
  if (kind == SET_UP) set_up();
  if (kind == RUN) run();
  if (kind == CHECK) check();
  if (kind == RESET) {
    if (regression_runtime_reset) regression_runtime_reset();
    open_done(0);
    close_frame();
  }
}

void regression_agent(void) {
  if (regression_runtime_reset) flags |= HAS_RESET;
  if (regression_model) flags |= HOLDS_MODEL, model = regression_model, model_bytes = regression_model_bytes;
  if (regression_guard) memset(regression_guard, GUARD, GUARD_BYTES);
  prepare_port();
  serve_for_ever();
}

OPTIONAL int main(void) {
  regression_agent();
  return 0;
}
