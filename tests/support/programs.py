"""Small programs written by hand behind `regression_program.h`, with the faults that a test asks for."""

import numpy as np

from regression.formats.mlf.program import Buffer, Entry, Program, Source

SIZE = 64
INT8 = np.dtype("int8")

# Three additions in a reused buffer. The first input byte picks a misbehaviour, so one build serves them all.
CHAIN = r"""
#include <stdint.h>
#include "regression_program.h"

static int8_t arena[64];
static const char *error;

__attribute__((noinline)) static int descend(volatile int depth) {
  volatile char frame[200];
  frame[0] = (char)depth;
  return depth < 0 ? 0 : descend(depth + 1) + frame[0];
}

__attribute__((noinline)) void stray(int8_t value) { *(volatile int8_t *)(uintptr_t)0xF0000000u = value; }

const char *regression_last_error(void) { return error; }

int32_t regression_run(uint32_t entry, void *const *inputs, void *const *outputs, regression_trace_fn trace) {
  int8_t *x = inputs[0], *y = outputs[0];
  if (entry == 1) {
    for (int i = 0; i < 64; i++) ((int32_t *)outputs[0])[i] = x[i] * ((int16_t *)inputs[1])[0];
    return 0;
  }
  for (int i = 0; i < 64; i++) arena[i] = (int8_t)(x[i] + STEP);
  if (trace) trace(0, arena, 64);
  switch (x[0]) {
    case 101: for (;;) __asm__ volatile("");
    case 102: stray(x[1]); break;
    case 103: error = "the kernel gave up"; return 7;
    case 104: y[64] = 0; break;
    case 105: return descend(x[1]);
    case 106: __builtin_trap();
    case 107: return 0;
    case 108: x[-1] = 0; break;
  }
  for (int i = 0; i < 64; i++) arena[i] = (int8_t)(arena[i] + STEP);
  if (trace) trace(1, arena, 64);
  for (int i = 0; i < 64; i++) y[i] = (int8_t)(arena[i] + STEP);
  for (int i = 0; i < 64; i++) x[i] = 0;
  return 0;
}
"""
HANG, STRAY_WRITE, STATUS, OVERRUN, RECURSION, TRAP, EARLY_RETURN, UNDERRUN = range(101, 109)

X, Y = Buffer("x", (SIZE,), INT8), Buffer('y "é"\n[entry]', (SIZE,), INT8)
CHAIN_ENTRIES = (
    Entry(
        "chain", (X,), (Y,), (Buffer("first", (SIZE,), INT8), Buffer("second", (4, 16), INT8, order=(1, 0)))
    ),
    Entry("scale", (X, Buffer("gain", (), np.dtype("int16"))), (Buffer("z", (SIZE,), np.dtype("int32")),)),
)


def program(folder, text, entries, name="model.c"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return Program((Source(folder / name),), (), entries)


def chain(folder, step=1, extra=""):
    return program(folder, f"#ifndef STEP\n#define STEP {step}\n#endif\n{CHAIN}{extra}", CHAIN_ENTRIES)


def mapping(folder, body, inputs=(X,), outputs=(Y,), prelude="", name="model.c"):
    """A program of one entry whose C statements are `body`."""
    text = f"""{prelude}
#ifdef __cplusplus
extern "C" {{
#endif
#include "regression_program.h"
const char *regression_last_error(void) {{ return 0; }}
int32_t regression_run(uint32_t entry, void *const *in, void *const *out, regression_trace_fn trace) {{
  {body}
  return 0;
}}
#ifdef __cplusplus
}}
#endif
"""
    return program(folder, text, (Entry("only", tuple(inputs), tuple(outputs)),), name)


def samples(count=3, first=0):
    """Inputs that hold SLIP's special bytes, with `first` as each sample's first byte."""
    x = np.random.default_rng(count).integers(-100, 100, (count, SIZE), dtype=np.int8)
    x[:, :6] = np.array([first, 0, 0xC0, 0xDB, 0xDC, 0xBD], np.uint8).view(np.int8)
    return {"x": x}
