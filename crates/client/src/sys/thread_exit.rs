//! Lets this library's threads start while another thread is inside `dlopen`.
//!
//! Plugins call the driver from their constructors, as UCX's do in every MPI program, and `dlopen` holds the loader's
//! lock meanwhile. Each new Rust thread registers a destructor through `__cxa_thread_atexit_impl`, and glibc's takes
//! that lock, so the constructor and the thread would wait for each other. glibc's only uses it to keep the library
//! loaded, which `-z nodelete` does already. So the library has its own, which it shows to nobody else.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

type Destructor = unsafe extern "C" fn(*mut c_void);

unsafe extern "C" {
    fn pthread_key_create(key: &mut c_uint, destructor: Destructor) -> c_int;
    fn pthread_getspecific(key: c_uint) -> *mut c_void;
    fn pthread_setspecific(key: c_uint, value: *const c_void) -> c_int;
}

macro_rules! forward_with {
    ($jump:literal) => {
        std::arch::global_asm!(
            ".globl __cxa_thread_atexit_impl",
            ".hidden __cxa_thread_atexit_impl",
            "__cxa_thread_atexit_impl:",
            $jump,
            sym register,
        );
    };
}
#[cfg(target_arch = "x86_64")]
forward_with!("jmp {}");
#[cfg(target_arch = "aarch64")]
forward_with!("b {}");

/// One of a thread's destructors, the newest first.
struct Registered {
    destructor: Destructor,
    object: *mut c_void,
    next: *mut c_void,
}

/// If it fails, the object is leaked when its thread ends.
extern "C" fn register(destructor: Destructor, object: *mut c_void, _library: *mut c_void) -> c_int {
    static KEY: OnceLock<Option<c_uint>> = OnceLock::new();
    let mut made = 0;
    // SAFETY: `run_all` gets only what is stored below.
    let key = KEY.get_or_init(|| (unsafe { pthread_key_create(&mut made, run_all) } == 0).then_some(made));
    let Some(key) = *key else { return -1 };
    // SAFETY: the key is never deleted.
    unsafe {
        let registered = Box::new(Registered { destructor, object, next: pthread_getspecific(key) });
        pthread_setspecific(key, Box::into_raw(registered).cast())
    }
}

/// The C library has emptied the key, and calls again if a destructor registers another.
unsafe extern "C" fn run_all(mut next: *mut c_void) {
    while !next.is_null() {
        // SAFETY: `register` boxed it on this thread, and its caller vouched for the destructor and the object.
        unsafe {
            let registered = Box::from_raw(next.cast::<Registered>());
            (registered.destructor)(registered.object);
            next = registered.next;
        }
    }
}
