//! How control requests and their messages are declared.

/// Gives each request its name on the wire and the type of its reply.
macro_rules! requests {
    ($($name:literal $request:ident -> $reply:ident;)*) => {$(
        impl $crate::control::Request for $request {
            const NAME: &'static str = $name;
            type Reply = $reply;
        }
    )*};
}

/// Gives each struct the defaults that let it be read from a peer that knows fewer fields.
macro_rules! messages {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        $item
    )*};
}
