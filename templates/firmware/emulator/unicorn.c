/* The Unicorn board: `unicorn LIBRARY CORE IMAGE RAM_ORIGIN RAM_BYTES`, with its link on the standard streams.
 *
 * In C because counting instructions takes a call for every block, and because it then starts in milliseconds.
 * A fault is one line on standard error, "fault: CAUSE pc=.. address=.. sp=..", and exit status 1. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <unicorn/unicorn.h>

#include "mailbox.h"

enum { PAGE = 0x1000, TRANSLATION_BUFFER = 32 << 20 };

/* Loaded by path at run time, so that one build of this program serves every Python environment. */
#define LIBRARY(X) \
  X(uc_open) X(uc_ctl) X(uc_strerror) X(uc_mem_map) X(uc_mmio_map) X(uc_mem_read) X(uc_mem_write) \
  X(uc_reg_read) X(uc_reg_write) X(uc_hook_add) X(uc_emu_start)
#define DECLARE(name) __typeof__(name) *name;
static struct { LIBRARY(DECLARE) } api;

static uc_engine *engine;
static uint8_t *flash;
static size_t flash_bytes;
static uint64_t ram_start, ram_end;
static uint64_t instructions;
static uint32_t transfer_address, received_bytes, count_high;
/* By start address / 2. Unicorn may end a block at different places, so its size is kept too. */
static struct { uint16_t bytes, instructions; } *blocks;

static void fail(const char *what, const char *why) {
  fprintf(stderr, "%s: %s\n", what, why);
  _exit(2);
}

static void check(uc_err error, const char *what) {
  if (error) fail(what, api.uc_strerror(error));
}

/* The processor family's own part. */
#include FAMILY_HEADER

static void fault_at(uint32_t pc, const char *cause, uint64_t address) {
  uint32_t sp;
  api.uc_reg_read(engine, SP, &sp);
  fprintf(stderr, "fault: %s pc=%x address=%x sp=%x\n", cause, pc, (uint32_t)address, sp);
  _exit(1);
}

static void fault(const char *cause, uint64_t address) {
  uint32_t pc;
  api.uc_reg_read(engine, PC, &pc);
  fault_at(pc, cause, address);
}

static void on_block(uc_engine *uc, uint64_t address, uint32_t bytes, void *unused) {
  if (address + bytes > flash_bytes) return; /* Not code: the fetch is about to fault. */
  if (blocks[address / 2].bytes != bytes) {
    uint16_t count = 0;
    for (uint64_t at = address; at < address + bytes; count++) at += instruction_bytes(flash + at);
    blocks[address / 2].bytes = (uint16_t)bytes;
    blocks[address / 2].instructions = count;
  }
  instructions += blocks[address / 2].instructions;
}

static bool on_bad_access(uc_engine *uc, uc_mem_type type, uint64_t address, int size, int64_t value, void *unused) {
  fault(type == UC_MEM_WRITE_PROT       ? "a write to flash"
        : type == UC_MEM_WRITE_UNMAPPED ? "a write outside its memory"
        : type == UC_MEM_READ_UNMAPPED  ? "a read outside its memory"
                                        : "a jump outside its code",
        address);
  return false;
}

/* Unicorn stores at full speed only to pages that cannot hold code and that no memory hook covers. */
static bool on_new_page(uc_engine *uc, uint64_t address, uc_mem_type type, uc_tlb_entry *page, void *unused) {
  const bool in_ram = address >= ram_start && address < ram_end;
  if (in_ram && type == UC_MEM_FETCH) fault("a jump outside its code", address);
  if (type != UC_MEM_FETCH) after_data_hook();
  page->paddr = address;
  page->perms = in_ram ? UC_PROT_READ | UC_PROT_WRITE : UC_PROT_ALL;
  return true;
}

static void on_exception(uc_engine *uc, uint32_t number, void *unused) {
  uint32_t pc;
  api.uc_reg_read(engine, PC, &pc);
  fault_at(pc - PC_PAST_EXCEPTION, exception_cause(number), 0);
}

static uint64_t on_mailbox_read(uc_engine *uc, uint64_t offset, unsigned size, void *unused) {
  if (offset == MAILBOX_RECEIVE) return received_bytes;
  if (offset == MAILBOX_COUNT_HIGH) return count_high;
  count_high = (uint32_t)(instructions >> 32);
  return (uint32_t)instructions;
}

static void on_mailbox_write(uc_engine *uc, uint64_t offset, unsigned size, uint64_t value, void *unused) {
  uint8_t block[PAGE];
  if (offset == MAILBOX_ADDRESS) {
    transfer_address = (uint32_t)value;
  } else if (offset == MAILBOX_COUNT_LOW) {
    instructions = 0;
  } else if (offset == MAILBOX_RECEIVE && value <= sizeof block) {
    long count = (long)read(0, block, (unsigned)value);
    if (count <= 0) _exit(0);
    received_bytes = (uint32_t)count;
    check(api.uc_mem_write(uc, transfer_address, block, received_bytes), "receive");
  } else if (offset == MAILBOX_SEND && value <= sizeof block) {
    check(api.uc_mem_read(uc, transfer_address, block, value), "send");
    if (fwrite(block, 1, value, stdout) != value || fflush(stdout)) _exit(0);
  } else {
    fault("a write outside its memory", MAILBOX_BASE + offset);
  }
}

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static void load_library(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
#define LOAD(name) \
  if (!library || !(api.name = (__typeof__(name) *)dlsym(library, #name))) fail(path, "cannot load " #name);
  LIBRARY(LOAD)
}

static void load_image(const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) fail(path, "cannot be read");
  size_t bytes = (size_t)ftell(file);
  rewind(file);
  flash_bytes = whole_pages(bytes);
  flash = calloc(flash_bytes, 1);
  blocks = calloc(flash_bytes / 2, sizeof *blocks);
  if (!flash || !blocks || fread(flash, 1, bytes, file) != bytes) fail(path, "cannot be loaded");
  fclose(file);
}

int main(int argc, char **argv) {
  uc_hook hook;
  if (argc != 6) fail("usage", "unicorn LIBRARY CORE IMAGE RAM_ORIGIN RAM_BYTES");
  load_library(argv[1]);
  load_image(argv[3]);
  ram_start = strtoul(argv[4], NULL, 0);
  ram_end = ram_start + whole_pages(strtoul(argv[5], NULL, 0));
  check(api.uc_open((uc_arch)ARCHITECTURE, (uc_mode)MODE, &engine), "open");
  check(api.uc_ctl(engine, UC_CTL_WRITE(UC_CTL_CPU_MODEL, 1), cpu_model(argv[2])), "choose the core");
  check(api.uc_ctl(engine, UC_CTL_WRITE(UC_CTL_TCG_BUFFER_SIZE, 1), TRANSLATION_BUFFER), "size the buffer");
  check(api.uc_ctl(engine, UC_CTL_WRITE(UC_CTL_TLB_TYPE, 1), UC_TLB_VIRTUAL), "take over the pages");
  check(api.uc_mem_map(engine, 0, flash_bytes, UC_PROT_READ | UC_PROT_EXEC), "map flash");
  check(api.uc_mem_write(engine, 0, flash, flash_bytes), "write flash");
  check(api.uc_mem_map(engine, ram_start, ram_end - ram_start, UC_PROT_READ | UC_PROT_WRITE), "map RAM");
  check(api.uc_mmio_map(engine, MAILBOX_BASE, PAGE, on_mailbox_read, NULL, on_mailbox_write, NULL), "map the link");
  check(api.uc_hook_add(engine, &hook, UC_HOOK_BLOCK, (void *)on_block, NULL, 1, 0), "count instructions");
  check(api.uc_hook_add(engine, &hook, UC_HOOK_TLB_FILL, (void *)on_new_page, NULL, 1, 0), "watch pages");
  check(api.uc_hook_add(engine, &hook, UC_HOOK_MEM_INVALID, (void *)on_bad_access, NULL, 0, ram_start - 1),
        "watch below RAM");
  check(api.uc_hook_add(engine, &hook, UC_HOOK_MEM_INVALID, (void *)on_bad_access, NULL, ram_end, UINT64_MAX),
        "watch above RAM");
  check(api.uc_hook_add(engine, &hook, UC_HOOK_INTR, (void *)on_exception, NULL, 1, 0), "watch exceptions");

  uc_err error = api.uc_emu_start(engine, reset(), 0xFFFFFFFF, 0, 0);
  fault(error == UC_ERR_INSN_INVALID ? "an undefined instruction"
        : error                      ? "a processor exception"
                                     : "a halt",
        0);
}
