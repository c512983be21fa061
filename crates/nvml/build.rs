//! Writes the library's exports.
//!
//! Each name in NVIDIA's library or header is answered by a handler in [`HANDLERS`], forwarded to the server, refused
//! as a change of settings, or reported as not supported.

use std::collections::BTreeSet;
use std::path::PathBuf;

use outboard_protocol::control::nvml::Getter;

use self::Argument::*;

/// One argument of a handler, and the C parameters that it is made from.
///
/// The compiler checks the types against the header. It cannot check which length belongs to which pointer, so
/// compare a new line of [`HANDLERS`] with the call's documentation.
#[derive(Clone, Copy)]
enum Argument {
    /// One parameter, passed on as it is.
    Value,
    /// One parameter that the handler does not get.
    Unused,
    /// A device's handle. The call fails before the handler runs if the handle is unknown.
    Device,
    /// One pointer, in this wrapper of `src/ffi/pointers.rs`.
    Pointer(&'static str),
    /// A pointer and its length, in the call's own order, in this wrapper of `src/ffi/pointers.rs`.
    Buffer(&'static str),
}

const OUT: Argument = Pointer("Out");
const VERSIONED: Argument = Pointer("Versioned");
const TEXT_IN: Argument = Pointer("TextIn");
const TEXT_OUT: Argument = Buffer("TextOut");
const ARRAY_OUT: Argument = Buffer("ArrayOut");
const LIST_OUT: Argument = Buffer("ListOut");

/// Each function of `src/ffi/handlers.rs`, its arguments, and the calls that it answers, without their `nvml`.
const HANDLERS: &[(&str, &[Argument], &str)] = &[
    ("init", &[], "Init Init_v2"),
    // The flags say what to do about GPUs that are missing or not attached, and a pool's GPUs never are.
    ("init", &[Unused], "InitWithFlags"),
    ("shutdown", &[], "Shutdown"),
    ("nvml_version", &[TEXT_OUT], "SystemGetNVMLVersion"),
    ("driver_version", &[TEXT_OUT], "SystemGetDriverVersion"),
    ("cuda_version", &[OUT], "SystemGetCudaDriverVersion SystemGetCudaDriverVersion_v2"),
    ("zero_count", &[OUT], "UnitGetCount GetExcludedDeviceCount"),
    ("zero_count", &[OUT, Unused], "SystemGetHicVersion"),
    ("create_event_set", &[OUT], "EventSetCreate"),
    ("free_event_set", &[Value], "EventSetFree"),
    ("wait_for_event", &[Value, OUT, Value], "EventSetWait EventSetWait_v2"),
    ("device_count", &[OUT], "DeviceGetCount DeviceGetCount_v2"),
    ("handle_by_index", &[Value, OUT], "DeviceGetHandleByIndex DeviceGetHandleByIndex_v2"),
    ("handle_by_bus_id", &[TEXT_IN, OUT], "DeviceGetHandleByPciBusId DeviceGetHandleByPciBusId_v2"),
    ("handle_by_uuid", &[TEXT_IN, OUT], "DeviceGetHandleByUUID"),
    ("handle_by_versioned_uuid", &[Pointer("UuidIn"), OUT], "DeviceGetHandleByUUIDV"),
    ("handle_by_serial", &[TEXT_IN, OUT], "DeviceGetHandleBySerial"),
    ("index", &[Device, OUT], "DeviceGetIndex"),
    ("name", &[Device, TEXT_OUT], "DeviceGetName"),
    ("uuid", &[Device, TEXT_OUT], "DeviceGetUUID"),
    ("pci_info", &[Device, OUT], "DeviceGetPciInfo_v3"),
    ("short_pci_info", &[Device, Pointer("ShortPciOut")], "DeviceGetPciInfo DeviceGetPciInfo_v2"),
    ("extended_pci_info", &[Device, VERSIONED], "DeviceGetPciInfoExt"),
    ("compute_capability", &[Device, OUT, OUT], "DeviceGetCudaComputeCapability"),
    ("zero", &[Device, OUT], "DeviceIsMigDeviceHandle DeviceGetAccountingMode DeviceGetSupportedEventTypes"),
    (
        "zero",
        &[Device, OUT, Unused],
        "DeviceGetEncoderSessions DeviceGetFBCSessions DeviceGetAccountingPids
         DeviceGetGraphicsRunningProcesses DeviceGetGraphicsRunningProcesses_v2 DeviceGetGraphicsRunningProcesses_v3
         DeviceGetMPSComputeRunningProcesses DeviceGetMPSComputeRunningProcesses_v2
         DeviceGetMPSComputeRunningProcesses_v3",
    ),
    ("mig_device", &[Device, Unused, Unused], "DeviceGetMigDeviceHandleByIndex"),
    ("field_values", &[Device, Buffer("FieldArray")], "DeviceGetFieldValues"),
    ("remote_pci_info", &[Device, Value, OUT], "DeviceGetNvLinkRemotePciInfo_v2"),
    ("short_remote_pci_info", &[Device, Value, Pointer("ShortPciOut")], "DeviceGetNvLinkRemotePciInfo"),
    ("nearest_gpus", &[Device, Value, LIST_OUT], "DeviceGetTopologyNearestGpus"),
    ("cpu_affinity", &[Device, ARRAY_OUT], "DeviceGetCpuAffinity"),
    ("cpu_affinity", &[Device, ARRAY_OUT, Unused], "DeviceGetCpuAffinityWithinScope"),
    ("keep_cpu_affinity", &[Device], "DeviceSetCpuAffinity DeviceClearCpuAffinity"),
    ("memory", &[Device, OUT], "DeviceGetMemoryInfo"),
    ("memory_v2", &[Device, VERSIONED], "DeviceGetMemoryInfo_v2"),
    (
        "programs",
        &[Device, LIST_OUT],
        "DeviceGetComputeRunningProcesses DeviceGetComputeRunningProcesses_v2 DeviceGetComputeRunningProcesses_v3",
    ),
    ("program_details", &[Device, Pointer("DetailList")], "DeviceGetRunningProcessDetailList"),
    ("process_name", &[Value, TEXT_OUT], "SystemGetProcessName"),
];

/// The calls that `src/ffi/exports.rs` exports itself, as their signatures are unlike the others' or in no header.
const EXPORTED_BY_HAND: &[&str] = &["nvmlErrorString", "nvmlInternalGetExportTable", "nvmlGetBlacklistDeviceCount"];

/// The words that mark a call as one that changes a GPU.
const CHANGING_VERBS: &str =
    "Activate Clear Create Destroy Discover Force Freeze Lock Modify Remove Reset Set Update Write";

macro_rules! signatures {
    ($($name:ident($($param:ident: $ty:ty),*) -> $result:ty;)*) => {
        /// Each call of the header, with the types of its parameters.
        const SIGNATURES: &[(&str, &[&str])] = &[$((stringify!($name), &[$(stringify!($ty)),*])),*];
    };
}

outboard_abi::for_each_nvml_function!(signatures);

fn main() -> std::io::Result<()> {
    for flag in ["-soname,libnvidia-ml.so.1", "-Bsymbolic", "-z,nodelete"] {
        println!("cargo::rustc-link-arg-cdylib=-Wl,{flag}");
    }
    println!("cargo::rerun-if-changed=build.rs");

    let mut names: BTreeSet<&str> = SIGNATURES.iter().map(|(name, _)| *name).collect();
    names.extend(outboard_abi::NVML_EXPORTS.lines());
    for call in HANDLERS.iter().flat_map(|(_, _, calls)| calls.split_whitespace()) {
        assert!(names.contains(format!("nvml{call}").as_str()), "nvml{call} has a handler but is not a call");
    }
    names.retain(|name| !EXPORTED_BY_HAND.contains(name));

    let code: String = names.into_iter().map(export).collect();
    let out_dir = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    std::fs::write(out_dir.join("exports.rs"), code)
}

/// Returns the source of the export `name`. Its parameters are named `a0`, `a1` and so on.
fn export(name: &str) -> String {
    let types = SIGNATURES.iter().find(|(known, _)| *known == name).map_or(&[][..], |(_, types)| types);
    let params: Vec<String> = types.iter().enumerate().map(|(position, ty)| format!("a{position}: {ty}")).collect();
    let params = params.join(", ");
    let body = body(name, types.len());
    format!(
        "#[unsafe(no_mangle)]\n\
         unsafe extern \"C\" fn {name}({params}) -> nvmlReturn_t {{ guard({name:?}, || {body}) }}\n"
    )
}

/// Returns the expression that answers the call `name`.
fn body(name: &str, param_count: usize) -> String {
    let answers = |calls: &str| calls.split_whitespace().any(|call| name.strip_prefix("nvml") == Some(call));
    if let Some((handler, arguments, _)) = HANDLERS.iter().find(|(_, _, calls)| answers(calls)) {
        return format!("handlers::{handler}({})", handler_arguments(name, arguments, param_count));
    }
    if Getter::find(name).is_some() {
        let words: Vec<String> = (0..param_count).map(|position| format!("a{position} as u64")).collect();
        return format!("unsafe {{ GetterCall::new({name:?}, &[{}]) }}?.forward()", words.join(", "));
    }
    let result = if changes_settings(name) { "NVML_ERROR_NO_PERMISSION" } else { "NVML_ERROR_NOT_SUPPORTED" };
    format!("handlers::refuse({result})")
}

/// Returns the expressions that turn the parameters of the call `name` into its handler's arguments.
fn handler_arguments(name: &str, arguments: &[Argument], param_count: usize) -> String {
    let mut params = (0..param_count).map(|position| format!("a{position}"));
    let mut next_param = || params.next().unwrap_or_else(|| panic!("{name} has too few parameters for its handler"));
    let mut expressions = Vec::new();
    for argument in arguments {
        let param = next_param();
        match argument {
            Unused => {}
            Value => expressions.push(param),
            Device => expressions.push(format!("machine::current()?.device({param})?")),
            Pointer(wrapper) => expressions.push(format!("unsafe {{ {wrapper}::new({param}) }}")),
            Buffer(wrapper) => expressions.push(format!("unsafe {{ {wrapper}::new({param}, {}) }}", next_param())),
        }
    }
    assert!(params.next().is_none(), "{name} has a parameter that its handler's line leaves out");
    expressions.join(", ")
}

/// Whether the call `name` changes a GPU. The `Set` of `EventSet` is a noun.
fn changes_settings(name: &str) -> bool {
    let has_changing_verb = CHANGING_VERBS.split(' ').any(|verb| name.contains(verb));
    has_changing_verb && !name.contains("Get") && !name.contains("EventSet")
}
