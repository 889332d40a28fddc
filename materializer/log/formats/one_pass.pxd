# The C types of one_pass.py, for Cython. Every index is still checked against its bounds.
cimport cython
from libc.stdint cimport int64_t

@cython.final
cdef class Cursor:
    cdef bytes data
    cdef Py_ssize_t at, end
    cdef int byte(self) except -1
    @cython.locals(part=int64_t, is_negative=cython.bint, magnitude=int64_t, shift=cython.int)
    cdef int64_t number(self) except? -1
    cdef Py_ssize_t skip(self, int64_t size) except -1

cdef class Reader:
    cdef read(self, Cursor cursor)
    cdef list read_many(self, Cursor cursor, int64_t count)
    @cython.locals(cursor=Cursor)
    cpdef read_all(self, bytes data, Py_ssize_t start)

cdef class Boolean(Reader):
    cdef read(self, Cursor cursor)

cdef class Long(Reader):
    cdef int64_t least, most
    cdef read(self, Cursor cursor)

cdef class Float(Reader):
    cdef double least, most
    @cython.locals(value=cython.double)
    cdef list read_many(self, Cursor cursor, int64_t count)

cdef class String(Reader):
    cdef Py_ssize_t shortest, longest
    @cython.locals(text=str)
    cdef read(self, Cursor cursor)

cdef class Hex(Reader):
    cdef int64_t digits
    cdef read(self, Cursor cursor)

cdef class Enum(Reader):
    cdef tuple symbols
    cdef read(self, Cursor cursor)

cdef class Nullable(Reader):
    cdef Reader other
    cdef read(self, Cursor cursor)

cdef class Array(Reader):
    cdef Reader items
    cdef int64_t longest
    @cython.locals(values=list, count=int64_t, room=int64_t)
    cdef read(self, Cursor cursor)

cdef class Record(Reader):
    cdef tuple fields
    cdef object build
    @cython.locals(field=Reader)
    cdef read(self, Cursor cursor)
