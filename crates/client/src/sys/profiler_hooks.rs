//! The functions that a profiler gives to CUPTI, and the buffers that they lend.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{NonNull, null, null_mut};

use outboard_abi::cuda::*;

/// A `CUpti_BuffersCallbackRequestFunc`.
pub type RequestFunction = unsafe extern "C" fn(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize);
/// A `CUpti_BuffersCallbackCompleteFunc`.
pub type CompleteFunction = unsafe extern "C" fn(context: u64, stream: u32, buffer: *mut u8, size: usize, used: usize);
/// A `CUpti_TimestampCallbackFunc`.
pub type ClockFunction = unsafe extern "C" fn() -> u64;
/// A `CUpti_CallbackFunc`.
pub type CallbackFunction = unsafe extern "C" fn(argument: u64, domain: u32, callback_id: u32, data: *const c_void);

/// A profiler's functions that lend buffers and take them back.
#[derive(Clone, Copy)]
pub struct BufferHooks {
    request: RequestFunction,
    complete: CompleteFunction,
}

/// A buffer that a profiler has lent.
pub struct Buffer {
    start: NonNull<u8>,
    size_bytes: usize,
    used_bytes: usize,
    /// How many more records the profiler allows.
    records_left: usize,
    complete: CompleteFunction,
}

// SAFETY: CUPTI fills and returns a buffer on any thread, which whoever made the hooks has agreed to.
unsafe impl Send for Buffer {}

impl BufferHooks {
    /// Wraps the two functions.
    ///
    /// # Safety
    /// Both must be safe to call on any thread, and must lend memory as CUPTI's documentation requires.
    pub unsafe fn new(request: RequestFunction, complete: CompleteFunction) -> BufferHooks {
        BufferHooks { request, complete }
    }

    /// Asks for an empty buffer, which the profiler may decline.
    pub fn request(self) -> Option<Buffer> {
        let mut start = null_mut();
        let mut size_bytes = 0;
        let mut max_records = 0;
        // SAFETY: whoever made the hooks vouched for the call, and the three outputs are valid.
        unsafe { (self.request)(&raw mut start, &raw mut size_bytes, &raw mut max_records) };
        let records_left = if max_records == 0 { usize::MAX } else { max_records };
        Some(Buffer { start: NonNull::new(start)?, size_bytes, used_bytes: 0, records_left, complete: self.complete })
    }
}

impl Buffer {
    /// Appends a record. Returns whether there was room for it.
    pub fn push(&mut self, record: &[u8]) -> bool {
        if self.records_left == 0 || record.len() > self.size_bytes - self.used_bytes {
            return false;
        }
        // SAFETY: the profiler has lent `size_bytes` until `complete`, and the record ends within them.
        unsafe { self.start.as_ptr().add(self.used_bytes).copy_from_nonoverlapping(record.as_ptr(), record.len()) };
        self.used_bytes += record.len();
        self.records_left -= 1;
        true
    }

    /// Gives the buffer back, with its records.
    pub fn complete(self) {
        // SAFETY: whoever made the hooks vouched for the call, and this is the buffer as it was lent.
        unsafe { (self.complete)(0, 0, self.start.as_ptr(), self.size_bytes, self.used_bytes) };
    }
}

/// A profiler's own clock.
#[derive(Clone, Copy)]
pub struct ClockHook(ClockFunction);

impl ClockHook {
    /// Wraps the function.
    ///
    /// # Safety
    /// The function must be safe to call on any thread.
    pub unsafe fn new(function: ClockFunction) -> ClockHook {
        ClockHook(function)
    }

    /// Reads the clock.
    pub fn read(self) -> u64 {
        // SAFETY: whoever made the hook vouched for the call.
        unsafe { (self.0)() }
    }
}

/// The arguments of a driver call, laid out as a C structure.
#[derive(Clone, Copy)]
pub struct Arguments<'a>(*const c_void, PhantomData<&'a ()>);

impl<'a> Arguments<'a> {
    /// Borrows the arguments.
    ///
    /// # Safety
    /// `T` must be a C structure with one field for each parameter of the function that is reported with it.
    pub unsafe fn new<T>(arguments: &'a T) -> Arguments<'a> {
        Arguments(std::ptr::from_ref(arguments).cast(), PhantomData)
    }
}

/// Where in a call a callback is made.
#[derive(Clone, Copy)]
pub enum Site {
    /// Before the call.
    Enter,
    /// After the call, which has this result.
    Exit(CUresult),
}

/// What a subscriber is told of a call.
pub struct CallbackData<'a> {
    /// Whether the call is about to be made or has returned.
    pub site: Site,
    /// The driver's function.
    pub function: &'static CStr,
    /// The kernel that the call launches.
    pub kernel: Option<&'static CStr>,
    /// The thread's context: its handle, and its number in records.
    pub context: Option<(u64, u32)>,
    /// The call's number in records.
    pub correlation: u32,
    /// The call's arguments.
    pub arguments: Arguments<'a>,
}

/// A `CUpti_CallbackData`.
#[repr(C)]
struct RawCallbackData {
    site: u32,
    function: *const c_char,
    arguments: *const c_void,
    result: *mut CUresult,
    kernel: *const c_char,
    context: u64,
    context_number: u32,
    own_word: *mut u64,
    correlation: u32,
}

/// A subscriber's function, with its argument.
#[derive(Clone, Copy)]
pub struct CallbackHook {
    function: CallbackFunction,
    argument: u64,
}

impl CallbackHook {
    /// Wraps the function.
    ///
    /// # Safety
    /// The function must be safe to call with the argument, on any thread, as CUPTI would call it.
    pub unsafe fn new(function: CallbackFunction, argument: u64) -> CallbackHook {
        CallbackHook { function, argument }
    }

    /// Calls the function. The subscriber keeps what it likes in `own_word` from the start of a call to its end.
    pub fn call(self, domain: u32, callback_id: u32, data: &CallbackData<'_>, own_word: &mut u64) {
        let (site, mut result) = match data.site {
            Site::Enter => (0, CUDA_SUCCESS),
            Site::Exit(result) => (1, result),
        };
        let (context, context_number) = data.context.unwrap_or_default();
        let raw = RawCallbackData {
            site,
            function: data.function.as_ptr(),
            arguments: data.arguments.0,
            result: &raw mut result,
            kernel: data.kernel.map_or(null(), CStr::as_ptr),
            context,
            context_number,
            own_word,
            correlation: data.correlation,
        };
        // SAFETY: whoever made the hook vouched for the call, and all that `raw` points to outlives it.
        unsafe { (self.function)(self.argument, domain, callback_id, (&raw const raw).cast()) };
    }
}
