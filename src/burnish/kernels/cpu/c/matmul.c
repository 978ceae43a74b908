// These kernels multiply fp32 matrices. One operand is copied into panels of PANEL columns; the other is read in place.
// A forward product copies the activations, so weights need no packed copy that could go stale or take memory.
// Each sum is made by one thread in one order, so a row's result depends neither on its neighbours nor on the threads.
#include "vector.h"

#define CHUNK 24            // rows in a task: whole tiles, and whole blocks of the transposition
#define WIDEST 512          // columns in a task
#define BLOCK_FLOATS 65536  // floats in the panels of one task, so that they stay in the second-level cache

enum { STORE, ADD, STORE_TRANSPOSED };

// Tile i of the rows starts at a.at + i * tile_step. Every thread of the team calls this.
INLINE void sweep(long rows, long columns, long depth, Operand a, long tile_step, const float *panels, float *c,
                  long c_row, int mode) {
    long count = ceil_div(columns, PANEL), fitting = least(BLOCK_FLOATS / (depth * PANEL), WIDEST / PANEL);
    long blocks = ceil_div(count, fitting < 2 ? 2 : fitting), chunks = ceil_div(rows, CHUNK);
    float buffer[CHUNK * WIDEST] __attribute__((aligned(64)));
#pragma omp for schedule(guided)
    for (long task = 0; task < blocks * chunks; task++) {
        long left = task / chunks * count / blocks * PANEL, top = task % chunks * CHUNK;
        long width = least((task / chunks + 1) * count / blocks * PANEL, columns) - left;
        long height = least(CHUNK, rows - top), buffer_row = ceil_div(width, PANEL) * PANEL;
        for (long i = 0; i < height; i += TILE_ROWS) {
            Operand strip = {a.at + (top + i) / TILE_ROWS * tile_step, a.row, a.step};
            long tall = least(TILE_ROWS, height - i);
            for (long j = 0; j < width; j += PANEL) {
                const float *b = panels + (left + j) * depth;
                // Each of the first two panels fetches half of the next strip, which may be as far away as main memory.
                const float *ahead = j < 2 * PANEL ? strip.at + tile_step + j / PANEL * (tile_step / 2) : b;
                int direct = mode != STORE_TRANSPOSED && j + PANEL <= width, add = direct && mode == ADD;
                float *to = direct ? c + (top + i) * c_row + left + j : buffer + i * buffer_row + j;
                long to_row = direct ? c_row : buffer_row;
                for (long row = 0; direct && row < tall; row++) __builtin_prefetch(to + row * to_row, 1);
                if (tall < TILE_ROWS) tiles(tall, depth, strip, b, PANEL, to, to_row, add);
                else if (j + LANES < width) tile_of(TILE_ROWS, 2, depth, strip, b, PANEL, to, to_row, add, ahead);
                else tile_of(TILE_ROWS, 1, depth, strip, b, PANEL, to, to_row, add, ahead);
            }
        }
        if (mode == STORE_TRANSPOSED) transpose(buffer, buffer_row, height, width, c + left * c_row + top, c_row);
        else
            for (long i = 0; i < height; i++)
                for (long j = width / PANEL * PANEL; j < width; j++) {
                    float *to = c + (top + i) * c_row + left + j;
                    *to = buffer[i * buffer_row + j] + (mode == ADD ? *to : 0);
                }
    }
}

// to[columns / width, depth, width] = from[depth, columns], filled up with zeros. Every thread of the team calls this.
INLINE void cut_into_panels(const float *from, long from_row, long depth, long columns, const long width, float *to) {
#pragma omp for schedule(static)
    for (long top = 0; top < depth; top += 8)
        for (long j = 0; j < columns; j += width)
            for (long k = top; k < least(top + 8, depth); k++) {
                float *piece = to + j * depth + k * width;
                if (j + width <= columns) memcpy(piece, from + k * from_row + j, 4 * width);
                else memset(piece, 0, 4 * width), memcpy(piece, from + k * from_row + j, 4 * (columns - j));
            }
}

// y[rows, outputs] = x[rows, inputs] weight[outputs, inputs]^T. With no x, the panels are those of the last call.
void project(long threads, const float *x, long x_row, long rows, long inputs, const float *weight, long outputs,
             float *y, long y_row, float *panels) {
#pragma omp parallel num_threads(threads)
    {
        if (x) {
#pragma omp for schedule(static)
            for (long i = 0; i < rows; i += PANEL) {
                if (i + PANEL > rows) memset(panels + i * inputs, 0, 4 * PANEL * inputs);
                transpose(x + i * x_row, x_row, least(PANEL, rows - i), inputs, panels + i * inputs, PANEL);
            }
        }
        sweep(outputs, rows, inputs, (Operand){weight, inputs, 1}, TILE_ROWS * inputs, panels, y, y_row,
              STORE_TRANSPOSED);
    }
}

// c[rows, columns] = a[rows, depth] b[depth, columns], or is increased by it.
void multiply(long threads, const float *a, long a_row, const float *b, long b_row, long rows, long depth, long columns,
              float *c, long c_row, long add, float *panels) {
#pragma omp parallel num_threads(threads)
    {
        cut_into_panels(b, b_row, depth, columns, PANEL, panels);
        sweep(rows, columns, depth, (Operand){a, a_row, 1}, TILE_ROWS * a_row, panels, c, c_row, add ? ADD : STORE);
    }
}

// Does what `multiply` does, for an `a` that is stored as [depth, rows].
void multiply_transposed(long threads, const float *a, long a_row, const float *b, long b_row, long rows, long depth,
                         long columns, float *c, long c_row, long add, float *panels, float *strips) {
#pragma omp parallel num_threads(threads)
    {
        cut_into_panels(a, a_row, depth, rows, TILE_ROWS, strips);
        cut_into_panels(b, b_row, depth, columns, PANEL, panels);
        sweep(rows, columns, depth, (Operand){strips, 1, TILE_ROWS}, TILE_ROWS * depth, panels, c, c_row,
              add ? ADD : STORE);
    }
}
