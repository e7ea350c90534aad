/* Golden vectors from qopt. manifest.json names the layers and gives their settings. */
#ifndef QOPT_DUMP_H
#define QOPT_DUMP_H

#include <math.h>
#include <stdint.h>

#define qopt_0000_conv_0_conv_x_count 98 /* shape [1, 2, 7, 7] */
static const uint8_t qopt_0000_conv_0_conv_x[98] = {
    137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137,
    137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137,
    137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137,
    137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137,
    137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137,
    137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137,
    137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137,
    137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137, 137,
    137, 137,
};

#define qopt_0000_conv_0_conv_w_count 24 /* shape [3, 2, 2, 2] */
static const int8_t qopt_0000_conv_0_conv_w[24] = {
    67, -48, -79, -41, -18, 62, -10, -82, -34, 20, 62, 45,
    98, -63, 76, -89, 11, -46, -60, 31, -39, 12, -48, -70,
};

#define qopt_0000_conv_0_conv_x_zero_point_count 1 /* shape [] */
static const uint8_t qopt_0000_conv_0_conv_x_zero_point[1] = {
    120,
};

#define qopt_0000_conv_0_conv_w_zero_point_count 3 /* shape [3] */
static const int8_t qopt_0000_conv_0_conv_w_zero_point[3] = {
    0, 3, -5,
};

#define qopt_0000_conv_0_conv_bias_count 3 /* shape [3, 1, 1] */
static const int32_t qopt_0000_conv_0_conv_bias[3] = {
    4000, -9000, 650,
};

#define qopt_0000_conv_0_conv_accumulator_count 108 /* shape [1, 3, 6, 6] */
static const int32_t qopt_0000_conv_0_conv_accumulator[108] = {
    1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467,
    1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467,
    1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467, 1467,
    -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453,
    -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453,
    -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453, -7453,
    -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223,
    -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223,
    -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223, -2223,
};

#define qopt_0000_conv_1_rescale_output_count 108 /* shape [1, 3, 6, 6] */
static const uint8_t qopt_0000_conv_1_rescale_output[108] = {
    134, 134, 134, 134, 134, 134, 134, 134, 134, 134, 134, 134,
    134, 134, 134, 134, 134, 134, 134, 134, 134, 134, 134, 134,
    134, 134, 134, 134, 134, 134, 134, 134, 134, 134, 134, 134,
    116, 116, 116, 116, 116, 116, 116, 116, 116, 116, 116, 116,
    116, 116, 116, 116, 116, 116, 116, 116, 116, 116, 116, 116,
    116, 116, 116, 116, 116, 116, 116, 116, 116, 116, 116, 116,
    122, 122, 122, 122, 122, 122, 122, 122, 122, 122, 122, 122,
    122, 122, 122, 122, 122, 122, 122, 122, 122, 122, 122, 122,
    122, 122, 122, 122, 122, 122, 122, 122, 122, 122, 122, 122,
};

#define qopt_0000_conv_1_rescale_zero_point_count 1 /* shape [] */
static const uint8_t qopt_0000_conv_1_rescale_zero_point[1] = {
    128,
};

#define qopt_0000_conv_1_rescale_min_count 1 /* shape [] */
static const uint8_t qopt_0000_conv_1_rescale_min[1] = {
    0,
};

#define qopt_0000_conv_1_rescale_max_count 1 /* shape [] */
static const uint8_t qopt_0000_conv_1_rescale_max[1] = {
    255,
};

#define qopt_0000_conv_1_rescale_shift_count 3 /* shape [3, 1, 1] */
static const int32_t qopt_0000_conv_1_rescale_shift[3] = {
    22, 24, 23,
};

#define qopt_0000_conv_1_rescale_x_zero_point_count 1 /* shape [] */
static const int64_t qopt_0000_conv_1_rescale_x_zero_point[1] = {
    0,
};

#define qopt_0000_conv_1_rescale_multiplier_count 3 /* shape [3, 1, 1] */
static const int32_t qopt_0000_conv_1_rescale_multiplier[3] = {
    18455, 26844, 23488,
};

#define qopt_0000_conv_1_rescale_offset_count 1 /* shape [] */
static const int64_t qopt_0000_conv_1_rescale_offset[1] = {
    0,
};

#endif
