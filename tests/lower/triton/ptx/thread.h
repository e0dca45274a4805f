/* What a translated thread uses. Every register is 64 bits, and holds a float as its bits. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t u64;
typedef uint32_t u32;
typedef uint16_t u16;
typedef uint8_t u8;
typedef int64_t s64;
typedef int32_t s32;
typedef int16_t s16;
typedef int8_t s8;

/* Why a thread has stopped. */
enum { FINISHED, AT_BLOCK_BARRIER, AT_WARP_BARRIER, MISALIGNED };
enum { MAX_THREADS = 1024, WARP = 32 };

static u64 *parameters;
static u32 block, blocks;
static u8 shared[1 << 16];
/* What each thread offers to its warp, and the same once the whole warp has arrived. */
static u64 offered[MAX_THREADS], exchanged[MAX_THREADS];

#define IN_SHARED(offset) ((u64)shared + (u32)(offset))
#define LANE_0 (thread & -WARP)

static float as_f32(u64 bits) { float x; memcpy(&x, &bits, 4); return x; }
static double as_f64(u64 bits) { double x; memcpy(&x, &bits, 8); return x; }
static u64 f64_bits(double x) { u64 bits; memcpy(&bits, &x, 8); return bits; }

/* A GPU's fp32 arithmetic gives one NaN only. */
static u64 f32_bits(float x) {
    u32 bits = 0x7fffffff;
    if (x == x) memcpy(&bits, &x, 4);
    return bits;
}

static float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
static s64 saturated(double x, double low, double high) { return x != x ? 0 : fmin(fmax(x, low), high); }
static u64 load(u64 address, int size) { u64 x = 0; memcpy(&x, (void *)address, size); return x; }
static void store(u64 address, u64 x, int size) { memcpy((void *)address, &x, size); }

/* Each nibble of `choice` picks a byte, and with its top bit set, that byte's sign. */
static u32 permuted(u32 low, u32 high, u32 choice) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, choice >>= 4) {
        s8 byte = ((u64)high << 32 | low) >> 8 * (choice & 7);
        result |= (u32)(u8)(choice & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}
