//! The options and reports of the driver's compiler, and the requests for the driver's linker.

use std::ffi::CString;

use outboard_abi::cuda::*;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::id::LinkerId;

/// Options for the driver's compiler. Only options that are plain numbers travel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JitOptions {
    /// The options, each of which [is plain](JitOption::is_plain).
    pub values: Vec<JitOption>,
    /// The room in the program's buffer for information.
    pub info_log_bytes: u32,
    /// The room in the program's buffer for errors.
    pub error_log_bytes: u32,
}

/// One option for the driver's compiler.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct JitOption {
    /// Which option this is.
    pub name: CUjit_option,
    /// The option's value.
    pub value: u64,
}

impl JitOption {
    /// Whether the value of the option `name` is a number, and not an address or an output.
    pub fn is_plain(name: CUjit_option) -> bool {
        let outputs = CU_JIT_WALL_TIME..=CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
        let symbols = CU_JIT_GLOBAL_SYMBOL_NAMES..=CU_JIT_GLOBAL_SYMBOL_COUNT;
        let references = CU_JIT_REFERENCED_KERNEL_NAMES..=CU_JIT_REFERENCED_VARIABLE_COUNT;
        name < CU_JIT_NUM_OPTIONS && !outputs.contains(&name) && !symbols.contains(&name) && !references.contains(&name)
    }
}

/// The outputs of the driver's compiler.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JitReport {
    /// How long the compiler has worked.
    pub milliseconds: f32,
    /// The log of information, without its NUL.
    #[serde(with = "serde_bytes")]
    pub info_log: Vec<u8>,
    /// The log of errors, without its NUL.
    #[serde(with = "serde_bytes")]
    pub error_log: Vec<u8>,
}

/// Calls `cuLinkCreate`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateLinker {
    /// The id of the new linker.
    pub id: LinkerId,
    /// The linker's options.
    pub options: JitOptions,
}

impl Declaration for CreateLinker {
    type Answer = JitReport;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Calls `cuLinkAddData`. The payload is the input. The call has its answer even if the driver refuses the input.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddToLinker {
    /// The linker.
    pub id: LinkerId,
    /// What the input is.
    pub kind: CUjitInputType,
    /// The input's name in the logs.
    pub name: Option<CString>,
    /// The input's own options.
    pub options: JitOptions,
}

impl Declaration for AddToLinker {
    type Answer = InputReports;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::Bytes,
            stream: None,
        }
    }
}

/// The answer to [`AddToLinker`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputReports {
    /// The report for the linker's options.
    pub linker: JitReport,
    /// The report for the input's own options.
    pub input: JitReport,
}

/// Calls `cuLinkComplete`. The call has its answer even if linking fails.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CompleteLinker {
    /// The linker.
    pub id: LinkerId,
}

impl Declaration for CompleteLinker {
    type Answer = LinkedImage;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`CompleteLinker`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkedImage {
    /// The report for the linker's options.
    pub report: JitReport,
    /// The cubin, which is empty if linking failed.
    #[serde(with = "serde_bytes")]
    pub image: Vec<u8>,
}

/// Calls `cuLinkDestroy`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DestroyLinker {
    /// The linker.
    pub id: LinkerId,
}

impl Declaration for DestroyLinker {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}
