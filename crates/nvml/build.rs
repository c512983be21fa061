//! Writes the library's exports. Each name of NVIDIA's library or header is answered by a handler that is named
//! here, forwarded to the server, refused as a change of settings, or not supported.

use std::collections::BTreeSet;
use std::fmt::Write;

use outboard_protocol::control::nvml::Getter;

/// On each line a handler, and the calls that it answers, without their `nvml`.
const HANDLERS: &str = "
    machine::init Init Init_v2
    machine::init_with_flags InitWithFlags
    machine::shutdown Shutdown
    system::nvml_version SystemGetNVMLVersion
    system::driver_version SystemGetDriverVersion
    system::cuda_version SystemGetCudaDriverVersion SystemGetCudaDriverVersion_v2
    system::none UnitGetCount GetExcludedDeviceCount
    system::no_items SystemGetHicVersion
    system::create_events EventSetCreate
    system::free_events EventSetFree
    system::wait_for_events EventSetWait EventSetWait_v2
    device::count DeviceGetCount DeviceGetCount_v2
    device::by_index DeviceGetHandleByIndex DeviceGetHandleByIndex_v2
    device::by_pci DeviceGetHandleByPciBusId DeviceGetHandleByPciBusId_v2
    device::by_uuid DeviceGetHandleByUUID
    device::by_versioned_uuid DeviceGetHandleByUUIDV
    device::by_serial DeviceGetHandleBySerial
    device::index DeviceGetIndex
    device::name DeviceGetName
    device::uuid DeviceGetUUID
    device::pci DeviceGetPciInfo_v3
    device::old_pci DeviceGetPciInfo DeviceGetPciInfo_v2
    device::extended_pci DeviceGetPciInfoExt
    device::capability DeviceGetCudaComputeCapability
    device::zero DeviceIsMigDeviceHandle DeviceGetAccountingMode DeviceGetSupportedEventTypes
    device::no_instance DeviceGetMigDeviceHandleByIndex
    device::no_items DeviceGetEncoderSessions DeviceGetFBCSessions DeviceGetAccountingPids
    forward::fields DeviceGetFieldValues
    topology::remote_pci DeviceGetNvLinkRemotePciInfo_v2
    topology::old_remote_pci DeviceGetNvLinkRemotePciInfo
    topology::nearest DeviceGetTopologyNearestGpus
    topology::cpus DeviceGetCpuAffinity
    topology::cpus_in_scope DeviceGetCpuAffinityWithinScope
    topology::keep_cpus DeviceSetCpuAffinity DeviceClearCpuAffinity
    usage::memory DeviceGetMemoryInfo
    usage::memory_v2 DeviceGetMemoryInfo_v2
    usage::programs DeviceGetComputeRunningProcesses DeviceGetComputeRunningProcesses_v2
    usage::programs DeviceGetComputeRunningProcesses_v3
    device::no_items DeviceGetGraphicsRunningProcesses DeviceGetGraphicsRunningProcesses_v2
    device::no_items DeviceGetGraphicsRunningProcesses_v3 DeviceGetMPSComputeRunningProcesses
    device::no_items DeviceGetMPSComputeRunningProcesses_v2 DeviceGetMPSComputeRunningProcesses_v3
    usage::details DeviceGetRunningProcessDetailList
    usage::process_name SystemGetProcessName
";

/// Their signatures are unlike the others', or in no header, so the source exports them itself.
const WRITTEN_OUT: &[&str] = &["nvmlErrorString", "nvmlInternalGetExportTable", "nvmlGetBlacklistDeviceCount"];

/// A call with one of these words in its name changes a GPU, unless it only handles a set of events.
const VERBS: &str = "Activate Clear Create Destroy Discover Force Freeze Lock Modify Remove Reset Set Update Write";

macro_rules! signatures {
    ($($name:ident($($param:ident: $ty:ty),*) -> $result:ty;)*) => {
        const SIGNATURES: &[(&str, &[&str])] = &[$((stringify!($name), &[$(stringify!($ty)),*])),*];
    };
}

outboard_abi::for_each_nvml_function!(signatures);

fn main() -> std::io::Result<()> {
    for flag in ["-soname,libnvidia-ml.so.1", "-Bsymbolic", "-z,nodelete"] {
        println!("cargo::rustc-link-arg-cdylib=-Wl,{flag}");
    }
    println!("cargo::rerun-if-changed=build.rs");
    let names: BTreeSet<_> =
        SIGNATURES.iter().map(|(name, _)| *name).chain(outboard_abi::NVML_EXPORTS.lines()).collect();
    for (_, call) in handlers() {
        assert!(names.contains(format!("nvml{call}").as_str()), "nvml{call} has a handler but is not a call");
    }
    let mut code = String::new();
    for name in names.into_iter().filter(|name| !WRITTEN_OUT.contains(name)) {
        let _ = writeln!(code, "#[unsafe(no_mangle)]\n{}", export(name));
    }
    std::fs::write(std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap_or_default()).join("exports.rs"), code)
}

fn handlers() -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = HANDLERS.lines().filter_map(|line| line.trim().split_once(' '));
    lines.flat_map(|(handler, calls)| calls.split(' ').map(move |call| (handler, call)))
}

fn export(name: &str) -> String {
    let types = SIGNATURES.iter().find(|(known, _)| *known == name).map_or(&[][..], |(_, types)| types);
    let list = |each: &dyn Fn(usize) -> String| Vec::from_iter((0..types.len()).map(each)).join(", ");
    let body = match handlers().find(|(_, call)| name.strip_prefix("nvml") == Some(call)) {
        Some((handler, _)) => format!("{handler}({})", list(&|n| format!("a{n}"))),
        None if Getter::find(name).is_some() => {
            format!("forward::call({name:?}, &[{}])", list(&|n| format!("a{n} as u64")))
        }
        None if changes_settings(name) => "machine::refuse(NVML_ERROR_NO_PERMISSION)".into(),
        None => "machine::refuse(NVML_ERROR_NOT_SUPPORTED)".into(),
    };
    let params = list(&|n| format!("a{n}: {}", types[n]));
    // The program owes us what it owes NVIDIA's library: pointers that are valid for this call.
    format!("unsafe extern \"C\" fn {name}({params}) -> nvmlReturn_t {{ enter({name:?}, || unsafe {{ {body} }}) }}")
}

fn changes_settings(name: &str) -> bool {
    !name.contains("Get") && !name.contains("EventSet") && VERBS.split(' ').any(|verb| name.contains(verb))
}
