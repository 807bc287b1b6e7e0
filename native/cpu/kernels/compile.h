// Each of these reserves the scratch memory that its op needs, and returns the code that runs it.
#pragma once

#include "core/ops.h"
#include "cpu/workspace.h"

namespace octavo::cpu::OCTAVO_ISA {

Kernel compile(const PackOp& op, Workspace& workspace);
Kernel compile(const QuantizeVectorsOp& op, Workspace& workspace);
Kernel compile(const DequantizeVectorsOp& op, Workspace& workspace);
Kernel compile(const EmbedOp& op, Workspace& workspace);
Kernel compile(const LinearOp& op, Workspace& workspace);
Kernel compile(const ExpertsOp& op, Workspace& workspace);
Kernel compile(const AttentionOp& op, Workspace& workspace);
Kernel compile(const LatentAttentionOp& op, Workspace& workspace);
Kernel compile(const DeltaOp& op, Workspace& workspace);
Kernel compile(const AddBiasOp& op, Workspace& workspace);
Kernel compile(const SelectOutputsOp& op, Workspace& workspace);
Kernel compile(const AllReduceOp& op, Workspace& workspace);
Kernel compile(const AllGatherOp& op, Workspace& workspace);
Kernel compile(const SendOp& op, Workspace& workspace);
Kernel compile(const ReceiveOp& op, Workspace& workspace);
Kernel compile(const RecordTokensOp& op, Workspace& workspace);
Kernel compile(const SampleOp& op, Workspace& workspace);
Kernel compile(const LookUpDraftsOp& op, Workspace& workspace);
Kernel compile(const CopyRowsOp& op, Workspace& workspace);
Kernel compile(const SpreadLogitsOp& op, Workspace& workspace);

}  // namespace octavo::cpu::OCTAVO_ISA
