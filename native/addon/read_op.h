#pragma once

#include "addon/checks.h"
#include "addon/views.h"
#include "core/ops.h"

namespace octavo {

// Turns an object of src/program/ops.ts into its struct, and checks it.
Op readOp(std::string_view kind, const Fields& op, Views& views, const Target& target);
std::string_view kindOf(const Fields& op);

}  // namespace octavo
