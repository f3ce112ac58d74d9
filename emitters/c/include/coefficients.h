/* Printed by derive_coefficients.py. Polynomials list the lowest power first. */
#pragma once
#include "base.h"

static const f32 rc_ln_2_f32 = 0x1.62e43p-1f;
static const f32 rc_log2_e_f32 = 0x1.715476p+0f;
static const f32 rc_log10_e_f32 = 0x1.bcb7b2p-2f;
static const f32 rc_sqrt_half_f32 = 0x1.6a09e6p-1f;
static const f32 rc_two_over_pi_f32 = 0x1.45f306p-1f;
static const f32 rc_ln_2_high_f32 = 0x1.62e4p-1f;
static const f32 rc_ln_2_low_f32 = 0x1.7f7d1cp-20f;
static const f32 rc_log10_2_high_f32 = 0x1.3442p-2f;
static const f32 rc_log10_2_low_f32 = -0x1.95ec1p-19f;
static const f32 rc_half_pi_parts_f32[] = {
    0x1.921fb6p+0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f
};
static const f32 rc_half_pi_short_parts_f32[] = {
    0x1.922p+0f, -0x1.2afp-18f, 0x1.0b48p-34f, -0x1.ee59dap-50f
};
/* e^x = 1 + x + x^2 P(x), within 2^-26.2 */
static const f32 rc_exp_f32[] = {
    0x1.p-1f, 0x1.5554aep-3f, 0x1.555486p-5f, 0x1.1228ap-7f, 0x1.6d99dep-10f
};
/* 2 arctanh(x) = 2x + x^3 P(x^2), within 2^-29.2 */
static const f32 rc_log_f32[] = {
    0x1.55557ap-1f, 0x1.995e78p-2f, 0x1.31ea76p-2f
};
/* sin(x) = x + x^3 P(x^2), within 2^-27.9 */
static const f32 rc_sin_f32[] = {
    -0x1.555544p-3f, 0x1.1106f6p-7f, -0x1.9929ecp-13f
};
/* cos(x) = 1 - x^2 / 2 + x^4 P(x^2), within 2^-33.1 */
static const f32 rc_cos_f32[] = {
    0x1.55554ap-5f, -0x1.6c0c1cp-10f, 0x1.99e158p-16f
};
/* arcsin(x) = x + x^3 P(x^2), within 2^-27.6 */
static const f32 rc_arcsin_f32[] = {
    0x1.5555cap-3f, 0x1.33014ep-4f, 0x1.748c5cp-5f, 0x1.8ba2a6p-6f, 0x1.59da84p-5f
};
/* arctan(x) = x + x^3 P(x^2), within 2^-26.0 */
static const f32 rc_arctan_f32[] = {
    -0x1.5554e6p-2f, 0x1.997adcp-3f, -0x1.231b66p-3f, 0x1.b568e2p-4f, -0x1.36804ep-4f,
    0x1.64cad8p-5f, -0x1.0fab1ep-6f, 0x1.85e3ecp-9f
};

static const f64 rc_ln_2_f64 = 0x1.62e42fefa39efp-1;
static const f64 rc_log2_e_f64 = 0x1.71547652b82fep+0;
static const f64 rc_log10_e_f64 = 0x1.bcb7b1526e50ep-2;
static const f64 rc_sqrt_half_f64 = 0x1.6a09e667f3bcdp-1;
static const f64 rc_two_over_pi_f64 = 0x1.45f306dc9c883p-1;
static const f64 rc_ln_2_high_f64 = 0x1.62e42fefa38p-1;
static const f64 rc_ln_2_low_f64 = 0x1.ef35793c7673p-45;
static const f64 rc_log10_2_high_f64 = 0x1.34413509f78p-2;
static const f64 rc_log10_2_low_f64 = 0x1.fef311f12b358p-46;
static const f64 rc_half_pi_parts_f64[] = {
    0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110
};
static const f64 rc_half_pi_short_parts_f64[] = {
    0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104
};
/* e^x = 1 + x + x^2 P(x), within 2^-55.6 */
static const f64 rc_exp_f64[] = {
    0x1.0000000000005p-1, 0x1.555555555555cp-3, 0x1.555555555207bp-5, 0x1.111111110e67ep-7,
    0x1.6c16c17f58959p-10, 0x1.a01a01b5f971cp-13, 0x1.a019a61c9f948p-16, 0x1.71dde9b3ab68cp-19,
    0x1.28a319020b6b2p-22, 0x1.af77378edefb5p-26
};
/* 2 arctanh(x) = 2x + x^3 P(x^2), within 2^-58.5 */
static const f64 rc_log_f64[] = {
    0x1.5555555555593p-1, 0x1.999999997f852p-2, 0x1.2492494243592p-2, 0x1.c71c51c2158c2p-3,
    0x1.74664e67d251p-3, 0x1.39a0154a4c7a1p-3, 0x1.2f16ca30d49f8p-3
};
/* 2 arctanh(x) = 2x + 2x^3 / 3 + x^5 P(x^2), within 2^-65.3 */
static const f64 rc_long_log_f64[] = {
    0x1.9999999999b36p-2, 0x1.2492492457171p-2, 0x1.c71c722e7cd31p-3, 0x1.745ce9803a38fp-3,
    0x1.3b1efe8ad469ap-3, 0x1.0f7e2c7b658bfp-3, 0x1.0e534bfc74031p-3
};
/* sin(x) = x + x^3 P(x^2), within 2^-57.8 */
static const f64 rc_sin_f64[] = {
    -0x1.5555555555547p-3, 0x1.111111110f5c6p-7, -0x1.a01a019bb7cf4p-13, 0x1.71de35275907fp-19,
    -0x1.ae5e25941d83p-26, 0x1.5d7fd0f76e784p-33
};
/* cos(x) = 1 - x^2 / 2 + x^4 P(x^2), within 2^-64.0 */
static const f64 rc_cos_f64[] = {
    0x1.555555555554ap-5, -0x1.6c16c16c14e91p-10, 0x1.a01a019c65de1p-16, -0x1.27e4f7d150569p-22,
    0x1.1ee9c44f18621p-29, -0x1.8f9995b2c1b85p-37
};
/* arcsin(x) = x + x^3 P(x^2), within 2^-55.9 */
static const f64 rc_arcsin_f64[] = {
    0x1.5555555555387p-3, 0x1.333333336f8c9p-4, 0x1.6db6db41d1c6dp-5, 0x1.f1c72c6ddc68bp-6,
    0x1.6e89ef6e9bdf6p-6, 0x1.1c6c2850874d6p-6, 0x1.c6f873e56f05fp-7, 0x1.8ee4df736c84bp-7,
    0x1.aab1f78065efp-8, 0x1.40b2ec1e66f8bp-6, -0x1.0af64c931e7fcp-6, 0x1.05cecdc60cff8p-5
};
/* arctan(x) = x + x^3 P(x^2), within 2^-57.7 */
static const f64 rc_arctan_f64[] = {
    -0x1.555555555552ap-2, 0x1.9999999995ae6p-3, -0x1.2492492392305p-3, 0x1.c71c718425ba4p-4,
    -0x1.745d11fb13c7fp-4, 0x1.3b136a166d0e2p-4, -0x1.110e6d8d4e2ep-4, 0x1.e1bcf7806555fp-5,
    -0x1.ae644c7fb07dep-5, 0x1.82eead3db42f3p-5, -0x1.59d7ee9708ef6p-5, 0x1.2c9816e6905eap-5,
    -0x1.eb492ce5a5f64p-6, 0x1.69d889c10b4d7p-6, -0x1.ca97ca95cccf6p-7, 0x1.dc04dbf63ba5ap-8,
    -0x1.7ea6f0011852ap-9, 0x1.ba3da9e5c5e92p-11, -0x1.44a4d5fd08702p-13, 0x1.c4a4be8232ce4p-17
};
