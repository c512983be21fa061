//! User objects. An object's destructor runs once no caller, graph, executable graph or launch holds the object.
#![allow(unsafe_code)]

use super::*;
use crate::graph::UserObject;
use crate::raw::HostFunction;

fn check_count(count: c_uint) -> Result {
    valid((1..=c_int::MAX as c_uint).contains(&count))
}

/// Returns a user object. Its handle stays good for as long as anything holds it.
fn user_object(state: &State, id: UserObjectId) -> Result<Arc<UserObject>> {
    let object = state.user_objects.get(id).or(Err(CUDA_ERROR_INVALID_VALUE))?;
    object.upgrade().ok_or(CUDA_ERROR_INVALID_VALUE)
}

/// Creates a user object, to which the caller holds `count` references.
///
/// # Safety
/// Calling `destructor(data)` once, on another thread, must be sound when the last reference has gone.
pub unsafe fn cuUserObjectCreate(
    out: Out<CUuserObject>,
    data: *mut c_void,
    destructor: CUhostFn,
    count: c_uint,
    flags: c_uint,
) -> Result {
    let mut state = lock_state()?;
    valid(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)?;
    check_count(count)?;
    out.check()?;
    // SAFETY: the caller vouches for the destructor, which only the object's `Drop` calls.
    let destructor = unsafe { HostFunction::new(destructor, data) }?;
    let object = Arc::new(UserObject { destructor });
    state.user_objects.remove_where(|_, other| other.strong_count() == 0);
    let id = state.user_objects.add(Arc::downgrade(&object));
    state.callers_user_objects.retain(id, object, count);
    out.write(id)
}

/// Adds to the caller's references to a user object.
pub fn cuUserObjectRetain(id: UserObjectId, count: c_uint) -> Result {
    let mut state = lock_state()?;
    check_count(count)?;
    let object = user_object(&state, id)?;
    state.callers_user_objects.retain(id, object, count);
    Ok(())
}

/// Drops some of the caller's references to a user object.
pub fn cuUserObjectRelease(id: UserObjectId, count: c_uint) -> Result {
    lock_state()?.callers_user_objects.release(id, count)
}

/// Gives a graph references to a user object: new ones, or some of the caller's.
pub fn cuGraphRetainUserObject(graph: GraphId, id: UserObjectId, count: c_uint, flags: c_uint) -> Result {
    let mut state = lock_state()?;
    check_count(count)?;
    let object = user_object(&state, id)?;
    state.graph(graph)?;
    valid(flags <= CU_GRAPH_USER_OBJECT_MOVE)?;
    if flags == CU_GRAPH_USER_OBJECT_MOVE {
        state.callers_user_objects.release(id, count)?;
    }
    state.graph(graph)?.user_objects.retain(id, object, count);
    Ok(())
}

/// Drops some of a graph's references to a user object.
pub fn cuGraphReleaseUserObject(graph: GraphId, id: UserObjectId, count: c_uint) -> Result {
    lock_state()?.graph(graph)?.user_objects.release(id, count)
}
