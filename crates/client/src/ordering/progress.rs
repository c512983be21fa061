//! All that ordering needs to know of the GPU.

/// A fence, which is done once its stream has finished all work before it.
pub trait Progress: Copy {
    /// Whether the worker has reported the fence. A fence that is done stays done.
    fn is_done(&self) -> bool;
}
