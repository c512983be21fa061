//! The macros that declare control requests and their messages.

/// Gives each request its name on the wire and the type of its reply. `Request` must be in scope.
///
/// A request that is harmless to repeat ends in `, repeatable`.
macro_rules! requests {
    ($($name:literal $request:ident -> $reply:ident $(, $mark:ident)?;)*) => {$(
        impl Request for $request {
            const NAME: &'static str = $name;
            $(const IS_REPEATABLE: bool = requests!(@$mark);)?
            type Reply = $reply;
        }
    )*};
    (@repeatable) => { true };
}

/// Makes each struct a message. A field that the sender left out gets its default, which lets the message grow.
macro_rules! messages {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        $item
    )*};
}
